-- The counters. journal.sql adds to them. Money is in 1e-12, and each amount is
-- high * 10^15 + low. Times are seconds since the epoch.
-- A budget is its percent-encoded names joined by "/".

CREATE TABLE totals (
    budget TEXT, period TEXT,
    keep_until INTEGER,
    reserved_high INTEGER DEFAULT 0, reserved_low INTEGER DEFAULT 0,
    cost_high INTEGER DEFAULT 0, cost_low INTEGER DEFAULT 0,
    estimated_high INTEGER DEFAULT 0, estimated_low INTEGER DEFAULT 0,
    input_tokens INTEGER DEFAULT 0, output_tokens INTEGER DEFAULT 0,
    cache_read_tokens INTEGER DEFAULT 0, cache_write_tokens INTEGER DEFAULT 0,
    reasoning_tokens INTEGER DEFAULT 0, embedding_tokens INTEGER DEFAULT 0,
    llm_calls INTEGER DEFAULT 0, calls INTEGER DEFAULT 0, unpriced_tokens INTEGER DEFAULT 0,
    PRIMARY KEY (budget, period)
) WITHOUT ROWID;
CREATE INDEX totals_by_age ON totals (keep_until) WHERE keep_until IS NOT NULL;

CREATE TABLE spending (
    budget TEXT, day TEXT, hour INTEGER, model TEXT, step TEXT,
    keep_until INTEGER,
    cost_high INTEGER DEFAULT 0, cost_low INTEGER DEFAULT 0,
    estimated_high INTEGER DEFAULT 0, estimated_low INTEGER DEFAULT 0,
    input_tokens INTEGER DEFAULT 0, output_tokens INTEGER DEFAULT 0,
    cache_read_tokens INTEGER DEFAULT 0, cache_write_tokens INTEGER DEFAULT 0,
    reasoning_tokens INTEGER DEFAULT 0, embedding_tokens INTEGER DEFAULT 0,
    llm_calls INTEGER DEFAULT 0, calls INTEGER DEFAULT 0, unpriced_tokens INTEGER DEFAULT 0,
    PRIMARY KEY (budget, day, hour, model, step)
) WITHOUT ROWID;
CREATE INDEX spending_by_age ON spending (keep_until);

CREATE TABLE steps (
    root TEXT, day TEXT, step TEXT, keep_until INTEGER, PRIMARY KEY (root, day, step)
) WITHOUT ROWID;
CREATE INDEX steps_by_age ON steps (keep_until);

-- The marks of alerts that have fired.
CREATE TABLE claims (
    budget TEXT, period TEXT, name TEXT, token TEXT, keep_until INTEGER,
    PRIMARY KEY (budget, period, name)
) WITHOUT ROWID;
CREATE INDEX claims_by_age ON claims (keep_until) WHERE keep_until IS NOT NULL;

CREATE TABLE labels (budget TEXT PRIMARY KEY, label TEXT) WITHOUT ROWID;

-- The open entries.
CREATE TABLE holds (
    root TEXT, id TEXT, lease_end REAL, record TEXT, PRIMARY KEY (root, id)
) WITHOUT ROWID;
CREATE INDEX holds_by_lease ON holds (lease_end);
