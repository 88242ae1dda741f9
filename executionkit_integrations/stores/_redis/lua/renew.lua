-- Request: `ids` and `lease_ms`.
for _, id in ipairs(request.ids) do
  if (tonumber(call('ZSCORE', LEASES, id)) or now) > now then
    -- ZREM goes first because Redis allows it over maxmemory, where a live call must not lapse.
    call('ZREM', LEASES, id)
    call('ZADD', LEASES, now + request.lease_ms, id)
  end
end
return {'ok', 0}
