//! Creates and opens the SQLite file, and commits batches of rows to it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use common::message::StorePosition;
use common::{Environment, JobNo, Output};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, ffi, params};
use scheduler::{Row, RowKey, SiteRow, WriteBatch};
use serde::de::DeserializeOwned;
use serde_json::to_string as json;

use super::commit_counter::CommitCounter;
use super::counter_mirror;
use super::jobs::write_job;
use super::migrate::{FORMAT, migrate};
use super::schema::SCHEMA;
use crate::disk::{private_file, sync_parent};

const STORE_FILE: &str = "store.db";
const LOG_FILE: &str = "store.db-wal";
const COUNTER_FILE: &str = "store.counter";
/// A larger store would take too long to check at each start. Its damage is found as it is read.
const MAX_CHECKED_BYTES: u64 = 64 << 20;

/// The first bytes of every SQLite file.
const MAGIC: &[u8] = b"SQLite format 3\0";
/// Where an SQLite file's header holds `user_version`.
const FORMAT_OFFSET: usize = 60;

/// The open database.
pub struct Db {
    pub(super) sql: Connection,
    /// A cache of parsed job environments, by their row's id.
    pub(super) environments: RefCell<HashMap<i64, Environment>>,
    counter: CommitCounter,
    /// Whether the store was left without being closed, so that its log may hold rows that have been deleted.
    pub(super) had_log: bool,
}

/// What is read from the store when a site starts.
pub struct LoadedState {
    pub site: SiteRow,
    pub rows: Vec<Row>,
    /// From this job number on, `rows` has only the jobs that the site cannot start without.
    pub unread: Option<JobNo>,
    /// If the store may have gone back in time, this is the furthest position that it is known to have reached.
    pub behind: Option<StorePosition>,
    /// The machine has booted since the last commit, as it has after a snapshot of all of it is restored.
    pub has_rebooted: bool,
}

/// A failure to open, read or write the store.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Sql(#[from] rusqlite::Error),
    #[error("a stored value is damaged: {0}")]
    Value(#[from] serde_json::Error),
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("it is empty or missing, though this directory has had one")]
    Empty,
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("a newer gridlb wrote it (format {0}, where this one reads {FORMAT})")]
    Newer(u32),
    #[error("the agent is stopping")]
    Closed,
}

impl StoreError {
    /// Whether a write failed for lack of disk space. An exceeded quota shows as a failed write. A failed sync does
    /// not count, since nobody knows what it left on the disk.
    pub fn is_out_of_space(&self) -> bool {
        let Self::Sql(rusqlite::Error::SqliteFailure(error, _)) = self else { return false };
        error.code == ErrorCode::DiskFull || error.extended_code == ffi::SQLITE_IOERR_WRITE
    }
}

impl Db {
    pub fn path(dir: &Path) -> PathBuf {
        dir.join(STORE_FILE)
    }

    pub fn is_absent(dir: &Path) -> bool {
        !dir.join(STORE_FILE).exists() && !dir.join(COUNTER_FILE).exists()
    }

    /// Fails if a newer release wrote the store. This reads only the header, since SQLite makes a log beside
    /// whatever it opens. Any other fault, and a format number that is still only in the log, is left for
    /// [`Db::open`] to find.
    pub fn refuse_newer(dir: &Path) -> Result<(), StoreError> {
        let mut header = [0; FORMAT_OFFSET + size_of::<u32>()];
        let read = fs::File::open(Self::path(dir)).and_then(|file| file.read_exact_at(&mut header, 0));
        let [.., a, b, c, d] = header;
        match u32::from_be_bytes([a, b, c, d]) {
            newer if newer > FORMAT && read.is_ok() && header.starts_with(MAGIC) => {
                Err(StoreError::Newer(newer))
            }
            _ => Ok(()),
        }
    }

    /// Creates a store, which appears whole or not at all.
    pub fn create(dir: &Path, site: SiteRow, rows: Vec<Row>) -> Result<(), StoreError> {
        let draft = dir.join("store.new");
        let counter_draft = dir.join("counter.new");
        private_file().truncate(true).open(&draft)?;
        counter_mirror::remove(dir);
        let mut db = Self {
            sql: Connection::open(&draft)?,
            environments: RefCell::default(),
            counter: CommitCounter::open(&counter_draft)?,
            had_log: false,
        };
        db.sql
            .execute_batch(&format!("PRAGMA journal_mode = OFF; {SCHEMA} PRAGMA user_version = {FORMAT};"))?;
        db.commit(&WriteBatch {
            site,
            changes: rows.into_iter().map(|row| (row.key(), Some(row))).collect(),
        })?;
        db.counter.sync()?;
        drop(db);
        fs::File::open(&draft)?.sync_all()?;
        fs::rename(draft, dir.join(STORE_FILE))?;
        fs::rename(counter_draft, dir.join(COUNTER_FILE))?;
        Ok(sync_parent(&dir.join(STORE_FILE))?)
    }

    /// Opens the store, and migrates an older one. Nothing is written to a store that is refused. Of the jobs that
    /// can be paged in later, only the `first` few are read.
    pub fn open(dir: &Path, first: usize) -> Result<(Self, LoadedState), StoreError> {
        // SQLite would take an empty file for a new database, and delete the log beside it.
        let bytes = fs::metadata(dir.join(STORE_FILE)).map_or(0, |meta| meta.len());
        if bytes == 0 {
            return Err(StoreError::Empty);
        }
        let had_log = fs::metadata(dir.join(LOG_FILE)).is_ok_and(|log| log.len() > 0);
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let sql = Connection::open_with_flags(dir.join(STORE_FILE), flags)?;
        sql.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        // An exclusive lock needs no shared memory, which makes the log safe on NFS.
        sql.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;",
        )?;
        let format = check_store(&sql, bytes)?;
        let site: SiteRow = json_column(
            sql.prepare("SELECT value FROM site")?.query([])?.next()?.ok_or(StoreError::Empty)?,
            0,
        )?;
        sql.set_prepared_statement_cache_capacity(64);
        let mut db = Self {
            sql,
            environments: RefCell::default(),
            counter: CommitCounter::open(&dir.join(COUNTER_FILE))?,
            had_log,
        };
        // A store whose rows cannot be read stays in its old format.
        let transaction = db.sql.unchecked_transaction()?;
        migrate(&transaction, format)?;
        let (rows, unread) = db.load(first)?;
        transaction.commit()?;
        if format < FORMAT {
            // An older release looks for the number in the main file, before it changes anything.
            db.checkpoint()?;
        }
        db.sql.execute_batch("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8388608;")?;
        db.counter.open_mirror(dir);
        let behind = db.counter.detect_rollback(site.position)?;
        let has_rebooted = db.counter.is_from_earlier_boot()?;
        Ok((db, LoadedState { site, rows, unread, behind, has_rebooted }))
    }

    /// Writes the batch in one durable transaction.
    pub fn commit(&mut self, batch: &WriteBatch) -> Result<(), StoreError> {
        let transaction = self.sql.transaction()?;
        transaction.prepare_cached("REPLACE INTO site VALUES (1, ?)")?.execute([json(&batch.site)?])?;
        for (key, row) in &batch.changes {
            write(&transaction, key, row.as_ref())?;
        }
        transaction.commit()?;
        // A counter that lags only makes one check weaker, and must not stop the site.
        if let Err(error) = self.counter.write(batch.site.position) {
            tracing::warn!(%error, "cannot write the commit counter");
        }
        Ok(())
    }

    /// Folds the log into the main file, so that a stopped site's store is one file.
    pub fn checkpoint(&self) -> Result<(), StoreError> {
        Ok(self.sql.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
    }
}

/// Returns the format of a store whose file has this many bytes, unless it is too new or is found damaged.
fn check_store(sql: &Connection, bytes: u64) -> Result<u32, StoreError> {
    let format = match sql.pragma_query_value(None, "user_version", |row| row.get(0))? {
        known @ 1..=FORMAT => known,
        0 => return Err(StoreError::Damaged("it is not a gridlb store".into())),
        newer => return Err(StoreError::Newer(newer)),
    };
    if bytes <= MAX_CHECKED_BYTES {
        let verdict: String = sql.query_one("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict != "ok" {
            return Err(StoreError::Damaged(verdict.replace('\n', " ")));
        }
    }
    Ok(format)
}

/// Parses a column that holds JSON.
pub(super) fn json_column<T: DeserializeOwned>(
    row: &rusqlite::Row<'_>,
    column: usize,
) -> Result<T, StoreError> {
    let bytes = row.get_ref(column)?.as_bytes().map_err(rusqlite::Error::from)?;
    Ok(serde_json::from_slice(bytes)?)
}

/// Replaces one row, or deletes it if `row` is `None`.
fn write(sql: &Connection, key: &RowKey, row: Option<&Row>) -> Result<usize, StoreError> {
    let run =
        |statement, values: &[&dyn rusqlite::ToSql]| Ok(sql.prepare_cached(statement)?.execute(values)?);
    match row {
        Some(Row::Job(job)) => write_job(sql, job),
        Some(Row::Progress(job, progress)) => run(
            "REPLACE INTO progress VALUES (?, ?, ?, ?, ?, ?)",
            params![
                job.0,
                progress.ended.map_or(0, |at| at.0.max(1)),
                progress.touched().max(1),
                progress.ended.is_none() && !progress.is_plain(),
                super::counts(progress).state().to_string(),
                json(progress)?
            ],
        ),
        Some(Row::Task(job, index, task)) => {
            let ended = task.end().is_some();
            run("REPLACE INTO tasks VALUES (?, ?, ?, ?)", params![job.0, index, ended, json(task)?])
        }
        Some(Row::Output { job, index, attempt, output }) => {
            let (stdout, stderr) = match output {
                Output::Inline { stdout, stderr } => (Some(stdout), Some(stderr)),
                Output::Spooled { .. } => (None, None),
            };
            run("REPLACE INTO outputs VALUES (?, ?, ?, ?, ?)", params![job.0, index, attempt, stdout, stderr])
        }
        Some(row @ (Row::Spec(..) | Row::Run(..))) => {
            run("REPLACE INTO runs VALUES (?, ?)", params![json(key)?, json(row)?])
        }
        None if matches!(key, RowKey::Spec(..) | RowKey::Run(_)) => {
            run("DELETE FROM runs WHERE key = ?", params![json(key)?])
        }
        Some(row) => run("REPLACE INTO state VALUES (?, ?)", params![json(key)?, json(row)?]),
        None => run("DELETE FROM state WHERE key = ?", params![json(key)?]),
    }
}
