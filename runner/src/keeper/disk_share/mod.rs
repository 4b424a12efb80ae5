//! Holds guests to their share of the disks: a percentage of the space and inodes that would be free without them.
//!
//! No quota is needed. A `gauge` follows a disk's free space, which is cheap to read, and supposes that guests have
//! taken all that has gone. Only when that would put them over the share does the `meter` walk their `holdings`.
//! The keeper's `watch` then stops the guests that are growing. The agent has a meter too, for the inputs it fetches.

mod gauge;
mod growth;
mod holdings;
mod meter;
mod unlinked_files;
mod watch;

pub use self::holdings::{has_stored_files, stored_bytes};
pub use self::meter::{DiskReservation, GuestDiskMeter, ShareRefusal};
pub(super) use self::watch::{DiskWatch, WatchedGuest, largest_allocation};
