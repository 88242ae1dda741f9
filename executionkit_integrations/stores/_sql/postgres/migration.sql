-- From format 1, or from the tables as schema.sql has just made them. It copies nothing, so it is
-- quick at any size, and it can be run again.

-- Every transaction reads this table first, so the lock waits for those that are under way.
LOCK TABLE executionkit_format;

-- This fails if another application's table has one of our names.
SELECT FROM executionkit_totals totals, executionkit_spending spending, executionkit_steps steps,
    executionkit_claims claims, executionkit_labels labels, executionkit_overrides overrides,
    executionkit_credits credits, executionkit_receipts receipts, executionkit_holds holds,
    executionkit_entries entries, executionkit_shares shares
WHERE false AND ROW(
    totals.cost_high, spending.cost_high, steps.keep_until, claims.keep_until, labels.budget,
    overrides.cap_high, credits.credits_high, receipts.budget, holds.lease_end, entries.revision,
    shares.tally
) IS NULL;

ALTER TABLE executionkit_totals ADD COLUMN IF NOT EXISTS born bigint DEFAULT 0;
ALTER TABLE executionkit_spending ADD COLUMN IF NOT EXISTS born bigint DEFAULT 0;
DROP TABLE IF EXISTS executionkit_lapsed, executionkit_ended;
DELETE FROM executionkit_format WHERE budget_format = 1;
