//! Erases deleted rows from the store's files.
//!
//! SQLite's `secure_delete` is not enough by itself. The log keeps old pages until it is truncated, and a row that
//! moves when a tree is rebalanced leaves a copy in the unused part of its old page. So a table is free of deleted
//! rows only once it has been written afresh, and the log has been truncated.

use std::path::Path;

use super::{Db, StoreError};

/// A store with more than this in use is rebuilt through a temporary file.
const MAX_IN_MEMORY_VACUUM_BYTES: u64 = 64 << 20;

impl Db {
    /// Erases the runs and specs that have been deleted. The cost depends only on the runs that are still here.
    pub fn erase_old_runs(&self) -> Result<(), StoreError> {
        let transaction = self.sql.unchecked_transaction()?;
        let rows: Vec<(String, String)> = transaction
            .prepare_cached("SELECT key, value FROM runs")?
            .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
            .collect::<Result<_, _>>()?;
        // With no condition, this zeroes every page of the table.
        transaction.execute("DELETE FROM runs", [])?;
        for row in rows {
            transaction.prepare_cached("INSERT INTO runs VALUES (?, ?)")?.execute(row)?;
        }
        transaction.commit()?;
        self.checkpoint()
    }

    /// Runs a large deletion without zeroing the pages that it frees. That would copy them all to the log, on a disk
    /// that may be full, and [`Db::vacuum`] drops them anyway.
    pub fn without_zeroing<T>(
        &self,
        delete: impl FnOnce() -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        self.sql.execute_batch("PRAGMA secure_delete = FAST")?;
        let deleted = delete();
        self.sql.execute_batch("PRAGMA secure_delete = ON")?;
        deleted
    }

    pub fn request_vacuum(&self) -> Result<(), StoreError> {
        Ok(self.sql.execute_batch("REPLACE INTO vacuum_due VALUES (1)")?)
    }

    /// If a vacuum has been requested, writes the whole store afresh, which erases every deleted row and shrinks
    /// the file. Returns whether the vacuum must wait for disk space.
    pub fn vacuum(&self, dir: &Path) -> Result<bool, StoreError> {
        if !self.sql.prepare_cached("SELECT 1 FROM vacuum_due")?.exists([])? {
            return Ok(false);
        }
        let pragma = |name| self.sql.pragma_query_value(None, name, |row| row.get::<_, u64>(0));
        let used = pragma("page_count")?.saturating_sub(pragma("freelist_count")?) * pragma("page_size")?;
        // One copy goes to the log, and another perhaps to a temporary file. Running jobs must not be left without room.
        let disk = rustix::fs::statvfs(dir).map_err(std::io::Error::from)?;
        if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < 2 * used + files::RESERVE_BYTES
        {
            return Ok(true);
        }
        let place = if used <= MAX_IN_MEMORY_VACUUM_BYTES { "MEMORY" } else { "FILE" };
        self.sql
            .execute_batch(&format!("PRAGMA temp_store = {place}; VACUUM; PRAGMA temp_store = DEFAULT;"))?;
        self.checkpoint()?;
        self.sql.execute_batch("DELETE FROM vacuum_due")?;
        Ok(false)
    }
}
