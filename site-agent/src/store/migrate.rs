//! Migrates an older store to the current format, one format at a time.

use common::{Format1Record, RosterRecord};
use rusqlite::Connection;

use super::StoreError;

/// The current format of the state directory, apart from the runner's files.
///
/// Rows, tokens and the counter are JSON. So a field can be added to any of them if it has a default, and an older
/// release may drop it. Anything else, a new enum variant included, needs a new step, the same change in the
/// schema, and a new fixture in `tests/fixtures`.
pub(super) const FORMAT: u32 = MIGRATION_STEPS.len() as u32 + 1;

/// The first step turns format 1 into format 2, and so on. A step that has been released never changes.
const MIGRATION_STEPS: [MigrationStep; 1] = [to_format_2];

type MigrationStep = fn(&Connection) -> Result<(), StoreError>;

const FORMAT_2_TABLES: &str = r#"
    CREATE TABLE runs (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    INSERT INTO runs SELECT * FROM state WHERE key GLOB '{"Spec":*' OR key GLOB '{"Run":*';
    DELETE FROM state WHERE key IN (SELECT key FROM runs);
    CREATE TABLE vacuum_due (one INTEGER PRIMARY KEY CHECK (one = 1));
    -- Format 1 left deleted rows in the file.
    INSERT INTO vacuum_due VALUES (1);
"#;

/// Brings a store of the format `from`, which is from 1 to [`FORMAT`], up to date. The caller holds a transaction,
/// so that a crash leaves the store in one format or the other.
pub(super) fn migrate(sql: &Connection, from: u32) -> Result<(), StoreError> {
    for (step, reached) in MIGRATION_STEPS.iter().zip(2u32..) {
        if reached > from {
            step(sql)?;
            sql.pragma_update(None, "user_version", reached)?;
        }
    }
    Ok(())
}

fn to_format_2(sql: &Connection) -> Result<(), StoreError> {
    sql.execute_batch(FORMAT_2_TABLES)?;
    // In format 2, a roster record keeps the bytes that were signed.
    let mut select =
        sql.prepare(r#"SELECT key, value ->> 'Record' FROM state WHERE key GLOB '{"Record":*'"#)?;
    let rows = select.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?;
    for (key, old) in rows.collect::<Result<Vec<(String, String)>, _>>()? {
        let record = RosterRecord::from(serde_json::from_str::<Format1Record>(&old)?);
        let value = serde_json::json!({ "Record": record }).to_string();
        sql.execute("UPDATE state SET value = ? WHERE key = ?", [value, key])?;
    }
    Ok(())
}
