//! The tables and indexes of the store, in its current format.

/// Creates an empty store. A change here needs a migration step in `migrate`.
pub(super) const SCHEMA: &str = "
    CREATE TABLE site (one INTEGER PRIMARY KEY CHECK (one = 1), value TEXT NOT NULL);
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY, uuid BLOB NOT NULL, uid INTEGER NOT NULL, inputs BLOB,
        env INTEGER NOT NULL, name TEXT NOT NULL, user TEXT NOT NULL, value TEXT NOT NULL
    );
    -- All that a filter asks of a job, without the rest of its row.
    CREATE INDEX listed ON jobs (number, uid, user, name);
    CREATE INDEX jobs_by_uid ON jobs (uid, number);
    CREATE INDEX jobs_by_inputs ON jobs (inputs) WHERE inputs NOT NULL;
    CREATE INDEX jobs_by_uuid ON jobs (uuid);
    CREATE INDEX jobs_by_env ON jobs (env);
    -- An id is never used again, so what it names can be cached.
    CREATE TABLE environments (
        id INTEGER PRIMARY KEY AUTOINCREMENT, hash BLOB NOT NULL UNIQUE, value TEXT NOT NULL
    );
    -- Each row is a list, from that task's line on.
    CREATE TABLE lines (job INTEGER, task INTEGER, value TEXT NOT NULL, PRIMARY KEY (job, task));
    -- `ended` is the time of the end, or 0. `size` counts the tasks that have a row, and is at least 1.
    CREATE TABLE progress (
        number INTEGER PRIMARY KEY, ended INTEGER NOT NULL, size INTEGER NOT NULL,
        entangled INTEGER NOT NULL, state TEXT NOT NULL, value TEXT NOT NULL
    );
    CREATE INDEX by_state ON progress (state, number);
    -- The unfinished jobs that are not plain, which a site cannot start without.
    CREATE INDEX needed ON progress (number) WHERE entangled;
    CREATE INDEX history ON progress (ended, number, size) WHERE ended;
    -- Deleted jobs whose other rows have yet to go.
    CREATE TABLE pruned (number INTEGER PRIMARY KEY);
    CREATE INDEX unfinished ON progress (number) WHERE NOT ended;
    CREATE TABLE tasks (
        job INTEGER, task INTEGER, ended INTEGER NOT NULL, value TEXT NOT NULL, PRIMARY KEY (job, task)
    ) WITHOUT ROWID;
    -- Both channels are null when they are in files.
    CREATE TABLE outputs (
        job INTEGER, task INTEGER, attempt INTEGER, stdout BLOB, stderr BLOB, PRIMARY KEY (job, task, attempt)
    );
    -- The runs at this site, and their jobs' specs. All of these are loaded at the start. They are apart from the
    -- other rows so that the table is small enough to write afresh.
    CREATE TABLE runs (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    -- Has a row while the file may hold deleted rows that only a VACUUM will erase.
    CREATE TABLE vacuum_due (one INTEGER PRIMARY KEY CHECK (one = 1));
    -- Every other row. All of these are loaded at the start.
    CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
";
