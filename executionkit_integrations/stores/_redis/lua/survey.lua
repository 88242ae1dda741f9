-- Own key: the expiry times.
-- Returns the overdue holds, and the key of every day and period that is stored.
return {overdue_records(-1), call('ZRANGE', KEYS[FIRST_OWN_KEY], 0, -1)}
