-- The same tables as in SQLite, whose schema describes them. All text is ASCII, and sorts by its
-- bytes whatever the database's collation.
--
-- An index entry holds at most 2,704 bytes, and a name can be longer. So an index has the first
-- 600 characters of each name, and a unique one also has a digest of the rest.
--
-- An index with a WHERE clause serves only statements that test that column. That leaves the
-- planner no wrong choice to make, and then keep, while a table is still empty.
--
-- A database that publishes all its tables can change one with no primary key only if it has a
-- REPLICA IDENTITY. Each paragraph below makes one table, and is run if that table is missing.

CREATE OR REPLACE FUNCTION executionkit_rest(text) RETURNS bytea LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT CASE WHEN length($1) > 600 THEN sha256(decode($1, 'escape')) ELSE '' END
$$;

CREATE TABLE executionkit_format (budget_format integer PRIMARY KEY);

CREATE TABLE executionkit_totals (
    budget text COLLATE "C", period text COLLATE "C",
    keep_until bigint,
    reserved_high bigint DEFAULT 0, reserved_low bigint DEFAULT 0,
    cost_high bigint, cost_low bigint, estimated_high bigint, estimated_low bigint,
    input_tokens bigint, output_tokens bigint, cache_read_tokens bigint, cache_write_tokens bigint,
    reasoning_tokens bigint, embedding_tokens bigint,
    llm_calls bigint, calls bigint, unpriced_tokens bigint
) WITH (fillfactor = 80);
CREATE UNIQUE INDEX ON executionkit_totals (left(budget, 600), period, executionkit_rest(budget));
CREATE INDEX ON executionkit_totals (left(budget, 600)) WHERE period = 'all';
CREATE INDEX ON executionkit_totals (keep_until) WHERE keep_until IS NOT NULL;
ALTER TABLE executionkit_totals REPLICA IDENTITY FULL;

CREATE TABLE executionkit_spending (
    budget text COLLATE "C", day text COLLATE "C", hour bigint,
    model text COLLATE "C", step text COLLATE "C",
    keep_until bigint,
    cost_high bigint, cost_low bigint, estimated_high bigint, estimated_low bigint,
    input_tokens bigint, output_tokens bigint, cache_read_tokens bigint, cache_write_tokens bigint,
    reasoning_tokens bigint, embedding_tokens bigint,
    llm_calls bigint, calls bigint, unpriced_tokens bigint
);
CREATE UNIQUE INDEX ON executionkit_spending (
    left(budget, 600), day, hour, left(model, 600), left(step, 600),
    executionkit_rest(budget), executionkit_rest(model), executionkit_rest(step)
);
CREATE INDEX ON executionkit_spending (keep_until) WHERE keep_until IS NOT NULL;
ALTER TABLE executionkit_spending REPLICA IDENTITY FULL;

CREATE TABLE executionkit_steps (
    root text COLLATE "C", day text COLLATE "C", step text COLLATE "C", keep_until bigint
);
CREATE UNIQUE INDEX ON executionkit_steps (
    left(root, 600), day, left(step, 600), executionkit_rest(root), executionkit_rest(step)
);
CREATE INDEX ON executionkit_steps (keep_until) WHERE keep_until IS NOT NULL;
ALTER TABLE executionkit_steps REPLICA IDENTITY FULL;

CREATE TABLE executionkit_claims (
    budget text COLLATE "C", period text COLLATE "C", name text COLLATE "C",
    token text, keep_until bigint
);
CREATE UNIQUE INDEX ON executionkit_claims (
    left(budget, 600), period, name, executionkit_rest(budget)
);
CREATE INDEX ON executionkit_claims (keep_until) WHERE keep_until IS NOT NULL;
ALTER TABLE executionkit_claims REPLICA IDENTITY FULL;

CREATE TABLE executionkit_labels (budget text COLLATE "C", label text);
CREATE UNIQUE INDEX ON executionkit_labels (left(budget, 600), executionkit_rest(budget));
ALTER TABLE executionkit_labels REPLICA IDENTITY FULL;

CREATE TABLE executionkit_overrides (budget text COLLATE "C", cap_high bigint, cap_low bigint);
CREATE UNIQUE INDEX ON executionkit_overrides (left(budget, 600), executionkit_rest(budget));
ALTER TABLE executionkit_overrides REPLICA IDENTITY FULL;

CREATE TABLE executionkit_credits (
    budget text COLLATE "C", period text COLLATE "C",
    keep_until bigint, credits_high bigint, credits_low bigint
);
CREATE UNIQUE INDEX ON executionkit_credits (left(budget, 600), period, executionkit_rest(budget));
CREATE INDEX ON executionkit_credits (keep_until) WHERE keep_until IS NOT NULL;
ALTER TABLE executionkit_credits REPLICA IDENTITY FULL;

CREATE TABLE executionkit_receipts (budget text COLLATE "C", id text COLLATE "C");
CREATE UNIQUE INDEX ON executionkit_receipts (left(budget, 600), id, executionkit_rest(budget));
ALTER TABLE executionkit_receipts REPLICA IDENTITY FULL;

CREATE TABLE executionkit_holds (
    root text COLLATE "C", id text COLLATE "C", lease_end double precision, record text
);
CREATE INDEX ON executionkit_holds (id);
CREATE INDEX ON executionkit_holds (left(root, 600), lease_end) WHERE lease_end IS NOT NULL;
ALTER TABLE executionkit_holds REPLICA IDENTITY FULL;

CREATE TABLE executionkit_entries (
    position bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text COLLATE "C" UNIQUE, revision bigint, keep_until bigint,
    time bigint, day text COLLATE "C", hour bigint, model text COLLATE "C", step text COLLATE "C",
    run_id text COLLATE "C", record text
);
CREATE INDEX ON executionkit_entries (keep_until) WHERE keep_until IS NOT NULL;
CREATE INDEX ON executionkit_entries (run_id) WHERE run_id IS NOT NULL;

CREATE TABLE executionkit_shares (
    budget text COLLATE "C", time bigint, id text COLLATE "C", keep_until bigint, tally bigint[]
);
CREATE INDEX ON executionkit_shares (left(budget, 600), time, id);
CREATE INDEX ON executionkit_shares (keep_until) WHERE keep_until IS NOT NULL;
ALTER TABLE executionkit_shares REPLICA IDENTITY FULL;
