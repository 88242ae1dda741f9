-- Returns the holds whose lease has not ended.
return records_of(call('ZRANGEBYSCORE', LEASES, now + 1, '+inf'))
