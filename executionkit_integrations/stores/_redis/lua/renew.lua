local lease, ids = unpack(cjson.decode(ARGV[1]))

for _, id in ipairs(ids) do
  if (tonumber(call('ZSCORE', LEASES, id)) or now) > now then
    -- ZREM goes first because Redis allows it over maxmemory, where a live call must not lapse.
    call('ZREM', LEASES, id)
    call('ZADD', LEASES, now + lease, id)
  end
end
return 1
