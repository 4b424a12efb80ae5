//! The vocabulary that every other crate shares: ids, jobs, load, terms and wire messages. No I/O.

mod bytes;
mod credits;
mod detector;
mod environment;
mod ids;
mod indices;
mod job;
pub mod limits;
mod load;
pub mod message;
mod note;
mod process;
mod record;
mod resources;
mod speed;
mod table;
mod term;
mod time;
mod window;
pub mod wire;

pub use credits::Credits;
pub use detector::{Detector, Pace, Rtt};
pub use environment::{Environment, Environments};
pub use ids::{BadName, JobNo, RunId, SiteId, SiteMap, SiteName, Stamp, Ticket};
pub use indices::{BadIndices, Indices};
pub use job::{
    BadJob, Channel, Digest, Exit, JobClass, JobSpec, Outcome, Output, Place, Program, SlurmStyle, Usage,
    User,
};
pub use load::{Cluster, Level, Load, Thresholds};
pub use note::Note;
pub use process::{ProcessLimit, ProcessResource, ProcessState};
pub use record::{Fact, Notary, Profile, Record, Signature};
pub use resources::{Amount, Kit, Labels, Resources};
pub use speed::{Background, Outlook, Speed, scale};
pub use table::{Entry, Table, TableDelta};
pub use term::{Claim, Term};
pub use time::{Now, Period, Time, Wall};
pub use window::{Room, Shape, Window};
