-- The tables that the first release's files lack.

CREATE TABLE overrides (budget TEXT PRIMARY KEY, cap_high INTEGER, cap_low INTEGER) WITHOUT ROWID;

CREATE TABLE credits (
    budget TEXT, period TEXT, keep_until INTEGER, credits_high INTEGER, credits_low INTEGER,
    PRIMARY KEY (budget, period)
) WITHOUT ROWID;
CREATE INDEX credits_by_age ON credits (keep_until) WHERE keep_until IS NOT NULL;

-- The ids of the credits that each budget has had.
CREATE TABLE receipts (budget TEXT, id TEXT, PRIMARY KEY (budget, id)) WITHOUT ROWID;
