-- Runs a batch of writes, and gives one row for each. dialect.py fills in the braces from the
-- shared statements. Postgres keeps a function's plans, so no statement has to be prepared.
(writes jsonb) RETURNS TABLE (verdicts boolean[], balances json[])
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    limb CONSTANT numeric := {limb};
    one_write jsonb;
    given record;
    balance record;
    cap numeric;
BEGIN
    FOR one_write IN SELECT jsonb_array_elements(writes) LOOP
        verdicts := ARRAY[]::boolean[];
        balances := ARRAY[]::json[];
        FOR given IN SELECT * FROM jsonb_to_recordset(one_write -> 'checks') AS ({parameters}) LOOP
            CASE given.sql
                WHEN 'LIMIT' THEN
                    SELECT * INTO balance FROM ({balance}) AS stored;
                    balances := balances || row_to_json(balance);
                    -- This is Limit.is_kept. The comparison is null if there is no cap or no need.
                    cap := balance.cap_high * limb + balance.cap_low;
                    IF given.is_ceiling THEN
                        cap := given.max_cost;
                    ELSIF cap IS DISTINCT FROM 0 THEN
                        cap := coalesce(cap, given.max_cost)
                            + balance.credits_high * limb + balance.credits_low;
                    END IF;
                    verdicts := verdicts || coalesce(
                        balance.cost_high * limb + balance.cost_low
                            + balance.reserved_high * limb + balance.reserved_low
                            + given.need <= cap,
                        true
                    );
                {checks}
            END CASE;
        END LOOP;
        RETURN NEXT;
        CONTINUE WHEN false = ANY (verdicts);
        FOR given IN SELECT * FROM jsonb_to_recordset(one_write -> 'changes') AS ({parameters}) LOOP
            CASE given.sql
                {changes}
            END CASE;
        END LOOP;
    END LOOP;
END
$$
