-- What format 2 adds to the counters.

-- The `position` of a counter's first entry. An entry's share is in a counter only if that is
-- no later than its own position, so a reset erases shares by deleting their rows. It is null
-- while a total holds only reservations.
ALTER TABLE totals ADD COLUMN born INTEGER DEFAULT 0;
ALTER TABLE spending ADD COLUMN born INTEGER DEFAULT 0;

-- The entries that are no longer open. Each revision gets a new position. `time` is in
-- microseconds, and the next four columns name its row in `spending`. `record` is the whole entry,
-- and is null if it is not in the journal, as after `forget`.
CREATE TABLE entries (
    position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, revision INTEGER, keep_until INTEGER,
    time INTEGER, day TEXT, hour INTEGER, model TEXT, step TEXT, run_id TEXT, record TEXT
);
CREATE INDEX entries_by_age ON entries (keep_until);
CREATE INDEX entries_by_run ON entries (run_id) WHERE run_id IS NOT NULL;

-- What each entry added to each budget, in the order in which the journal is read. `tally` is
-- null if a correction found the share erased. The row stays, so that `forget` finds the entry.
CREATE TABLE shares (
    budget TEXT, time INTEGER, id TEXT, keep_until INTEGER, tally TEXT,
    PRIMARY KEY (budget, time, id)
) WITHOUT ROWID;
CREATE INDEX shares_by_age ON shares (keep_until);

-- Only format 1's workers could still settle the calls that these name.
DROP TABLE IF EXISTS lapsed;
DROP TABLE IF EXISTS ended;
