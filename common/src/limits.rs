//! Sizes and counts past which input is refused. `docs/reference/limits.md` lists them for users.

/// The size of one message between sites.
pub const FRAME_BYTES: usize = 8 << 20;
/// A job's command, arguments and environment together.
pub const COMMAND_BYTES: usize = 1 << 20;
/// A script that travels with its job.
pub const SCRIPT_BYTES: usize = 1 << 20;
/// One argument or variable, with its terminator: Linux's `MAX_ARG_STRLEN`.
pub const ARGUMENT_BYTES: usize = 128 << 10;
/// A job's working or results directory: Linux's `PATH_MAX`.
pub const PATH_BYTES: usize = 4_096;
pub const JOB_NAME_BYTES: usize = 256;
pub const SITE_NAME_BYTES: usize = 63;
pub const ARRAY_TASKS: u64 = 10_000_000;
/// Comma-separated parts of an array's index list, after steps are expanded.
pub const ARRAY_RANGES: usize = 100_000;
pub const RETRIES: u32 = 1_000;
/// How often a task that has retries runs again after an eviction without using one.
pub const FREE_EVICTIONS: u32 = 10;
pub const CORES: u32 = 1_000_000;
pub const GPUS: u32 = 1_024;
/// The trusted sites that a site without a sandbox names to the grid.
pub const LISTED_TRUSTED_SITES: usize = 64;
/// Labels that one site has, or one job requires.
pub const LABELS: usize = 64;
/// A label's key and value together.
pub const LABEL_BYTES: usize = 256;
/// One line of an `--each-line` file.
pub const LINE_BYTES: usize = 16 << 10;
/// All the lines of an `--each-line` file together.
pub const LINES_BYTES: usize = 64 << 20;
/// `--input` paths of one job.
pub const INPUTS: usize = 100_000;
/// The files and folders within one job's inputs.
pub const INPUT_FILES: usize = 1_000_000;
/// The list of one job's input files, counting 128 bytes and the path for each.
pub const MANIFEST_BYTES: usize = 256 << 20;
/// Inputs that come within a request.
pub const INLINE_FILES: usize = 10_000;
/// `--output` patterns of one job.
pub const OUTPUTS: usize = 1_000;
/// Jobs that one job runs after.
pub const PARENTS: usize = 100_000;
/// Unfinished jobs at one site. An array counts once.
pub const QUEUED_JOBS: usize = 2_000_000;
/// The commands, scripts, variables and lines of a site's unfinished jobs together.
pub const QUEUED_BYTES: u64 = 8 << 30;
/// One user's connections to the control socket, or a quarter of the agent's limit on open files if less.
pub const CONNECTIONS: usize = 4_096;
/// One user's connections over TCP, or an eighth of the agent's limit on open files if less.
pub const TCP_CONNECTIONS: usize = 1_024;
/// TCP connections that have shown no token yet, or an eighth of the limit on open files if less. One address may
/// keep a quarter of them.
pub const UNAUTHENTICATED_CONNECTIONS: usize = 1_024;
/// Event streams that are open at a site. Where it has several users, each may have a quarter.
pub const EVENT_STREAMS: usize = 256;
/// Downloads of results that are under way at a site. Where it has several users, each may have a quarter.
pub const DOWNLOADS: usize = 64;
/// One user's API tokens.
pub const TOKENS: usize = 1_000;
/// The body of a request to the API. It has room for the largest command, script and lines with JSON's escapes.
pub const REQUEST_BYTES: usize = 128 << 20;
pub const SITES: usize = 4_096;
/// Addresses that one site advertises.
pub const ADDRESSES: usize = 16;
pub const ADDRESS_BYTES: usize = 300;
/// TCP ports of its machine that one site opens to guests.
pub const GUEST_PORTS: usize = 64;
/// Tasks in one offer.
pub const BATCH: usize = 256;
/// Kinds of waiting task that one request for room describes.
pub const TASK_SIZES: usize = 16;
/// Kinds of waiting task that a site describes to the master.
pub const KINDS: usize = 128;
/// Offers from one site that it has not yet declared settled.
pub const OPEN_OFFERS: usize = 4_096;
/// Output up to this size, both channels together, travels and is stored with the result.
pub const INLINE_OUTPUT_BYTES: u64 = 16 << 10;
/// How long a task's output waits for room on the disk, before the rest of it is dropped.
pub const OUTPUT_WAIT_SECONDS: u64 = 30;
/// How long processes that outlive a task's command may be idle before they are stopped.
pub const HELPER_IDLE_SECONDS: u64 = 2;
/// How long processes that outlive a task's command may work before they are stopped.
pub const HELPER_WORK_SECONDS: u64 = 30;
/// How long a guest that has ended waits for what it has sent to leave its network.
pub const GUEST_UPLOAD_SECONDS: u64 = 10;
/// Reservations on record that one site has asked for, or holds for any one other.
pub const RESERVATIONS: usize = 1_000;
/// Sites in one reservation.
pub const RESERVED_SITES: usize = 64;
/// How far ahead a reservation may end.
pub const RESERVED_AHEAD_DAYS: u64 = 366;
/// How long a reservation may last.
pub const RESERVED_DAYS: u64 = 31;
/// How far apart the clocks of two sites in a reservation may be, in seconds.
pub const CLOCK_SKEW_SECONDS: u64 = 5;
/// Jobs that one site bids for, or takes bids from, at once.
pub const BIDS: usize = 256;
/// Jobs of one user that bid at once.
pub const OWN_BIDS: usize = 64;
/// Sites at which one job bids.
pub const MARKETS: usize = 16;
/// Accounts at one site, and entries in its ledger.
pub const LEDGER: usize = 10_000;

/// Notes on one attempt.
pub const NOTES: usize = 16;
/// The size of one note, which may quote a few paths.
pub const NOTE_BYTES: usize = 4 * PATH_BYTES;

/// A job's standard input is kept for another attempt, unless an attempt reads more than this.
pub const STDIN_KEPT_BYTES: u64 = 256 << 20;
/// How much standard input the origin accepts beyond what it has passed on to the task's site.
pub const STDIN_AHEAD_BYTES: u64 = 16 << 20;
/// The standard input that one request may carry.
pub const STDIN_REQUEST_BYTES: usize = 2 << 20;
