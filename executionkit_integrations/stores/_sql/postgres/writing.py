"""`Store.write` as a function in Postgres, which keeps its plans, so nothing has to be prepared.

Its comments refer to the contract's numbered rules, and _requests.py makes its `writes`.
"""

import hashlib

from ..._format import FORMAT_VERSION, LIMB, MAX_STEPS_PER_DAY, OTHER_STEPS
from ..._types import LAPSED, OPEN, SETTLED
from ..limbs import CREDITS, RESERVED, TALLY, adding, listed, negated
from .dialect import PostgresDialect

_sql = PostgresDialect()
_IN_TREE, _OF_PART = _sql.same("root", "given.root"), _sql.same("budget", "part.budget")
_PERIODS = "unnest(given.periods, given.periods_until) AS periods (period, until)"
_PLACES = range(1, len(TALLY) + 1)
_PARTS_TALLY = listed([f"coalesce(tally[{place}], 0)" for place in _PLACES])
_LESS_TAKEN = negated(TALLY, [f"taken[{place}]" for place in _PLACES])

_DEFINITION = f"""(trees integer[], writes jsonb) RETURNS SETOF text LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan
-- Every statement has an index that serves it, also when the tables have outgrown their statistics.
-- Unlike a bitmap scan, an index scan marks deleted rows, and so need not pass over them again.
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
AS $$
DECLARE
    limb CONSTANT numeric := {LIMB};
    clear_root text;  -- The last one that was found to have nothing overdue.
    given record;
    earlier record;
    part record;
    asked record;
    balance record;
    is_new boolean;
    was_open boolean;
    has_room boolean;
    taken bigint[];
    erased text[];  -- The budgets that a correction must leave alone.
    step_until bigint;
    new_position bigint;
    cap numeric;
    override numeric;
    verdict text;
    balances json[];
BEGIN
    -- The first number is "EKcb", which keeps our advisory locks apart from the application's.
    PERFORM pg_advisory_xact_lock(1162568546, tree) FROM unnest(trees) AS tree;
    IF (SELECT max(budget_format) FROM executionkit_format) IS DISTINCT FROM {FORMAT_VERSION} THEN
        RAISE undefined_table;  -- The client then reads the format, and migrates or refuses.
    END IF;
    FOR given IN SELECT * FROM jsonb_to_recordset(writes) AS (
        root text, id text, revision bigint, lease double precision, keep_until bigint,
        time bigint, day text, hour bigint, model text, step text, run_id text, record text,
        rows_until bigint, periods text[], periods_until bigint[], parts jsonb,
        credited text, credit bigint[], receipt text, limits jsonb, labels jsonb
    ) LOOP
        -- Rule 1.
        IF given.revision IS DISTINCT FROM {LAPSED} AND given.root IS DISTINCT FROM clear_root THEN
            PERFORM FROM executionkit_holds WHERE {_IN_TREE} AND lease_end <= {_sql.clock} LIMIT 1;
            IF FOUND THEN
                RETURN NEXT '["overdue", []]';
                CONTINUE;
            END IF;
            clear_root := given.root;
        END IF;

        -- Rule 2. With no entry, `is_new` is null.
        verdict := 'done';
        SELECT * INTO earlier FROM executionkit_entries WHERE id = given.id;
        IF given.revision = {OPEN} THEN
            is_new := NOT (FOUND OR EXISTS (SELECT FROM executionkit_holds WHERE id = given.id));
        ELSE
            DELETE FROM executionkit_holds WHERE id = given.id;
            was_open := FOUND;
            is_new := coalesce(given.revision > earlier.revision,
                was_open OR given.revision = {SETTLED});
        END IF;

        -- Rule 3, for a credit.
        IF is_new AND given.receipt IS NOT NULL THEN
            INSERT INTO executionkit_receipts VALUES (given.credited, given.receipt)
            ON CONFLICT DO NOTHING;
            is_new := FOUND;
            verdict := CASE WHEN is_new THEN 'done' ELSE 'refused' END;
        END IF;
        IF is_new AND given.credited IS NOT NULL THEN
            INSERT INTO executionkit_credits AS credits
            SELECT given.credited, period, until, given.credit[1], given.credit[2] FROM {_PERIODS}
            {_sql.on_conflict("credits")} {adding("credits", CREDITS)};
        END IF;

        -- Rule 5.
        erased := ARRAY[]::text[];
        IF is_new AND earlier.id IS NOT NULL THEN
            FOR part IN SELECT * FROM jsonb_to_recordset(given.parts) AS (budget text) LOOP
                DELETE FROM executionkit_shares
                WHERE {_OF_PART} AND time = earlier.time AND id = given.id
                RETURNING tally INTO taken;
                UPDATE executionkit_spending AS spending
                SET {adding("spending", TALLY, _LESS_TAKEN)}
                WHERE taken IS NOT NULL AND {_sql.row_of("part.budget", "earlier")}
                    AND born <= earlier.position;
                IF FOUND THEN
                    UPDATE executionkit_totals AS totals SET {adding("totals", TALLY, _LESS_TAKEN)}
                    WHERE {_OF_PART} AND period = ANY (given.periods) AND born <= earlier.position;
                ELSIF given.revision > {SETTLED} THEN
                    erased := erased || part.budget;
                END IF;
            END LOOP;
            DELETE FROM executionkit_entries WHERE id = given.id;
            IF given.revision > {SETTLED} AND earlier.record IS NULL THEN  -- It has been forgotten.
                given.record := NULL;
                given.run_id := NULL;
            END IF;
        END IF;

        -- Rule 4.
        IF is_new AND given.revision > {OPEN} THEN
            SELECT keep_until INTO step_until FROM executionkit_steps
            WHERE {_IN_TREE} AND day = given.day AND {_sql.same("step", "given.step")};
            IF step_until IS NULL AND {MAX_STEPS_PER_DAY} <= (
                SELECT count(*) FROM executionkit_steps WHERE {_IN_TREE} AND day = given.day
            ) THEN
                given.step := '{OTHER_STEPS}';
            ELSIF given.rows_until > coalesce(step_until, -1) THEN
                INSERT INTO executionkit_steps
                VALUES (given.root, given.day, given.step, given.rows_until)
                {_sql.on_conflict("steps")} keep_until = excluded.keep_until;
            END IF;
            INSERT INTO executionkit_entries
                (id, revision, keep_until, time, day, hour, model, step, run_id, record)
            VALUES (given.id, given.revision, given.keep_until, given.time, given.day, given.hour,
                given.model, given.step, given.run_id, given.record)
            RETURNING position INTO new_position;
            WITH parts AS (
                SELECT budget, CASE WHEN was_open THEN held END AS held, tally AS given_tally,
                    CASE WHEN budget <> ALL (erased) THEN tally END AS tally
                FROM jsonb_to_recordset(given.parts) AS (budget text, tally bigint[], held bigint[])
            ), new_shares AS (
                INSERT INTO executionkit_shares
                SELECT budget, given.time, given.id, given.keep_until, tally FROM parts
                WHERE tally IS NOT NULL OR (given_tally IS NOT NULL AND given.record IS NOT NULL)
            ), new_rows AS (
                INSERT INTO executionkit_spending AS spending
                SELECT budget, given.day, given.hour, given.model, given.step, given.rows_until,
                    {_PARTS_TALLY}, new_position
                FROM parts WHERE tally IS NOT NULL
                {_sql.on_conflict("spending")} {adding("spending", TALLY)},
                    keep_until = greatest(spending.keep_until, excluded.keep_until)
            )
            INSERT INTO executionkit_totals AS totals
            SELECT budget, period, until, coalesce(held[1], 0), coalesce(held[2], 0),
                {_PARTS_TALLY}, CASE WHEN tally IS NOT NULL THEN new_position END
            FROM parts, {_PERIODS}
            WHERE tally IS NOT NULL OR held IS NOT NULL OR budget = given.credited
            {_sql.on_conflict("totals")} {adding("totals", [*TALLY, *RESERVED])},
                born = coalesce(totals.born, excluded.born);
        END IF;

        -- Rule 6.
        IF given.labels IS NOT NULL THEN
            INSERT INTO executionkit_labels AS labels SELECT budget, label
            FROM jsonb_to_recordset(given.labels) AS new (budget text, label text, replaces boolean)
            WHERE coalesce((
                SELECT new.replaces AND label != new.label FROM executionkit_labels AS labels
                WHERE {_sql.same("labels.budget", "new.budget")}
            ), true)
            {_sql.on_conflict("labels")} label = excluded.label;
        END IF;
        balances := ARRAY[]::json[];
        has_room := true;
        FOR asked IN SELECT * FROM jsonb_to_recordset(given.limits) AS (
            budget text, period text, max_cost numeric[], need numeric[], is_ceiling boolean
        ) LOOP
            {_sql.balance("asked.budget", "asked.period")} INTO balance;
            balances := balances || row_to_json(balance);
            -- This is Limit.is_kept. The comparison is null if there is no cap or no need.
            cap := asked.max_cost[1] * limb + asked.max_cost[2];
            IF NOT asked.is_ceiling THEN
                override := balance.cap_high * limb + balance.cap_low;
                cap := CASE WHEN override = 0 THEN 0 ELSE
                    coalesce(override, cap) + balance.credits_high * limb + balance.credits_low END;
            END IF;
            has_room := has_room AND (
                (balance.cost_high + balance.reserved_high + asked.need[1]) * limb
                    + balance.cost_low + balance.reserved_low + asked.need[2] <= cap
            ) IS NOT FALSE;
        END LOOP;

        -- Rule 3, for an open entry.
        IF is_new AND given.revision = {OPEN} AND NOT has_room THEN
            verdict := 'refused';
        ELSIF is_new AND given.revision = {OPEN} THEN
            INSERT INTO executionkit_holds (root, id, lease_end, record)
            VALUES (given.root, given.id, {_sql.clock} + given.lease, given.record);
            INSERT INTO executionkit_totals AS totals
            SELECT budget, period, until, held[1], held[2], {listed(["0"] * len(TALLY))}, NULL
            FROM jsonb_to_recordset(given.parts) AS (budget text, held bigint[]), {_PERIODS}
            {_sql.on_conflict("totals")} {adding("totals", RESERVED)};
        END IF;
        RETURN NEXT json_build_array(verdict, balances)::text;
    END LOOP;
END
$$"""

# It is named after its text, so that workers on different releases each find their own.
FUNCTION = f"executionkit_write_{hashlib.sha256(_DEFINITION.encode()).hexdigest()[:12]}"
CREATE_FUNCTION = f"CREATE FUNCTION {FUNCTION} {_DEFINITION}"
