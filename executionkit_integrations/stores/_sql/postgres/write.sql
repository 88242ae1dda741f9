-- `Store.write`, whose numbered rules the comments refer to. sql.py fills in the braces, and
-- _requests.py makes the writes. Postgres keeps a function's plans, so nothing has to be prepared.
(trees integer[], writes jsonb) RETURNS SETOF text LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan
-- Every statement has an index that serves it, also when the tables have outgrown their statistics.
-- Unlike a bitmap scan, an index scan marks deleted rows, and so need not pass over them again.
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
AS $$
DECLARE
    limb CONSTANT numeric := {limb};
    -- "EKcb", which keeps our advisory locks apart from the application's.
    lock_class CONSTANT integer := 1162568546;
    tree integer;
    clear_root text;  -- The last one that was found to have nothing overdue.
    given record;
    earlier record;
    part record;
    asked record;
    balance record;
    taken bigint[];
    erased text[];  -- The budgets that a correction must leave alone.
    had_share boolean;
    was_open boolean;
    is_new boolean;
    has_room boolean;
    new_position bigint;
    cap numeric;
    override numeric;
    verdict text;
    balances json[];
BEGIN
    FOREACH tree IN ARRAY trees LOOP
        PERFORM pg_advisory_xact_lock(lock_class, tree);
    END LOOP;
    IF (SELECT max(budget_format) FROM executionkit_format) IS DISTINCT FROM {format_version} THEN
        RAISE undefined_table;  -- The client then reads the format, and migrates or refuses.
    END IF;
    FOR given IN SELECT * FROM jsonb_to_recordset(writes) AS (
        root text, id text, revision bigint, lease double precision, keep_until bigint,
        time bigint, day text, hour bigint, model text, step text, run_id text, record text,
        rows_until bigint, periods text[], periods_until bigint[], parts jsonb,
        credited text, credit bigint[], receipt text, limits jsonb, labels jsonb
    ) LOOP
        -- Rule 1.
        IF given.revision IS DISTINCT FROM {lapsed} AND given.root IS DISTINCT FROM clear_root THEN
            IF EXISTS (SELECT FROM executionkit_holds WHERE {in_tree} AND lease_end <= {clock}) THEN
                RETURN NEXT '["overdue", []]';
                CONTINUE;
            END IF;
            clear_root := given.root;
        END IF;

        -- Rule 2.
        verdict := 'done';
        SELECT * INTO earlier FROM executionkit_entries WHERE id = given.id;
        is_new := given.id IS NOT NULL AND coalesce(earlier.revision < given.revision, true);
        IF is_new AND given.revision = {open} THEN
            is_new := NOT EXISTS (SELECT FROM executionkit_holds WHERE id = given.id);
        ELSIF is_new THEN
            DELETE FROM executionkit_holds WHERE id = given.id;
            was_open := FOUND;
            is_new := was_open OR earlier.id IS NOT NULL OR given.revision = {settled};
        END IF;

        -- Rule 3, for a credit.
        IF is_new AND given.receipt IS NOT NULL THEN
            INSERT INTO executionkit_receipts VALUES (given.credited, given.receipt)
            ON CONFLICT DO NOTHING;
            IF NOT FOUND THEN
                is_new := false;
                verdict := 'refused';
            END IF;
        END IF;
        IF is_new AND given.credited IS NOT NULL THEN
            INSERT INTO executionkit_credits AS credits
            SELECT given.credited, period, until, given.credit[1], given.credit[2]
            FROM unnest(given.periods, given.periods_until) AS periods (period, until)
            ON CONFLICT ({unique_total}) DO UPDATE SET {adding_credits};
        END IF;

        IF is_new AND given.revision > {open} THEN
            -- Rule 5.
            erased := ARRAY[]::text[];
            IF earlier.id IS NOT NULL THEN
                FOR part IN SELECT * FROM jsonb_to_recordset(given.parts) AS (budget text) LOOP
                    DELETE FROM executionkit_shares
                    WHERE {of_part} AND time = earlier.time AND id = given.id
                    RETURNING tally INTO taken;
                    had_share := FOUND;
                    UPDATE executionkit_spending AS spending SET {taking_off_row}
                    WHERE taken IS NOT NULL AND {earlier_row} AND born <= earlier.position;
                    IF FOUND THEN
                        UPDATE executionkit_totals AS totals SET {taking_off_total}
                        WHERE {of_part} AND period = ANY (given.periods) AND born <= earlier.position;
                    ELSIF given.revision > {settled} THEN
                        erased := erased || part.budget;
                        INSERT INTO executionkit_shares
                        SELECT part.budget, earlier.time, given.id, given.keep_until WHERE had_share;
                    END IF;
                END LOOP;
                DELETE FROM executionkit_entries WHERE position = earlier.position;
                IF given.revision > {settled} AND earlier.record IS NULL THEN
                    given.record := NULL;
                    given.run_id := NULL;
                END IF;
            END IF;

            -- Rule 4.
            IF given.step IS NOT NULL AND NOT EXISTS (
                SELECT FROM executionkit_steps
                WHERE {in_tree} AND day = given.day AND {of_step} AND keep_until >= given.rows_until
            ) THEN
                UPDATE executionkit_steps SET keep_until = given.rows_until
                WHERE {in_tree} AND day = given.day AND {of_step};
                IF NOT FOUND THEN
                    INSERT INTO executionkit_steps
                    SELECT given.root, given.day, given.step, given.rows_until
                    FROM executionkit_steps WHERE {in_tree} AND day = given.day
                    HAVING count(*) < {max_steps};
                END IF;
                IF NOT FOUND THEN
                    given.step := '{other_steps}';
                END IF;
            END IF;
            INSERT INTO executionkit_entries VALUES (
                DEFAULT, given.id, given.revision, given.keep_until, given.time,
                given.day, given.hour, given.model, given.step, given.run_id, given.record
            ) RETURNING position INTO new_position;
            WITH parts AS (
                SELECT budget, tally, CASE WHEN was_open THEN held END AS held
                FROM jsonb_to_recordset(given.parts) AS (budget text, tally bigint[], held bigint[])
                WHERE budget <> ALL (erased)
            ), new_shares AS (
                INSERT INTO executionkit_shares
                SELECT budget, given.time, given.id, given.keep_until, tally FROM parts
                WHERE tally IS NOT NULL
            ), new_rows AS (
                INSERT INTO executionkit_spending AS spending
                SELECT budget, given.day, given.hour, given.model, given.step, given.rows_until,
                    {tally_or_zeros}, new_position
                FROM parts WHERE tally IS NOT NULL
                ON CONFLICT ({unique_row}) DO UPDATE SET {adding_to_row},
                    keep_until = greatest(spending.keep_until, excluded.keep_until)
            )
            INSERT INTO executionkit_totals AS totals
            SELECT budget, period, until, coalesce(held[1], 0), coalesce(held[2], 0),
                {tally_or_zeros}, CASE WHEN tally IS NOT NULL THEN new_position END
            FROM parts, unnest(given.periods, given.periods_until) AS periods (period, until)
            WHERE tally IS NOT NULL OR held IS NOT NULL OR budget = given.credited
            ON CONFLICT ({unique_total}) DO UPDATE SET {adding_to_total},
                born = coalesce(totals.born, excluded.born);
        END IF;

        -- Rule 6.
        IF given.labels IS NOT NULL THEN
            INSERT INTO executionkit_labels AS labels
            SELECT budget, label
            FROM jsonb_to_recordset(given.labels) AS new (budget text, label text, replaces boolean)
            WHERE coalesce((
                SELECT new.replaces AND label != new.label FROM executionkit_labels AS labels
                WHERE {labelled}
            ), true)
            ON CONFLICT ({unique_budget}) DO UPDATE SET label = excluded.label;
        END IF;
        balances := ARRAY[]::json[];
        has_room := true;
        FOR asked IN SELECT * FROM jsonb_to_recordset(given.limits) AS (
            budget text, period text, max_cost numeric[], need numeric[], is_ceiling boolean
        ) LOOP
            {balance} INTO balance;
            balances := balances || row_to_json(balance);
            -- This is Limit.is_kept. The comparison is null if there is no cap or no need.
            cap := asked.max_cost[1] * limb + asked.max_cost[2];
            IF NOT asked.is_ceiling THEN
                override := balance.cap_high * limb + balance.cap_low;
                cap := CASE WHEN override = 0 THEN 0 ELSE
                    coalesce(override, cap) + balance.credits_high * limb + balance.credits_low END;
            END IF;
            has_room := has_room AND coalesce(
                (balance.cost_high + balance.reserved_high + asked.need[1]) * limb
                    + balance.cost_low + balance.reserved_low + asked.need[2] <= cap,
                true
            );
        END LOOP;

        -- Rule 3, for an open entry.
        IF is_new AND given.revision = {open} AND NOT has_room THEN
            verdict := 'refused';
        ELSIF is_new AND given.revision = {open} THEN
            INSERT INTO executionkit_holds
            VALUES (given.root, given.id, {clock} + given.lease, given.record);
            INSERT INTO executionkit_totals AS totals
            SELECT budget, period, until, held[1], held[2], {zeros}, NULL
            FROM jsonb_to_recordset(given.parts) AS (budget text, held bigint[]),
                unnest(given.periods, given.periods_until) AS periods (period, until)
            ON CONFLICT ({unique_total}) DO UPDATE SET {adding_reserved};
        END IF;
        RETURN NEXT json_build_array(verdict, balances)::text;
    END LOOP;
END
$$
