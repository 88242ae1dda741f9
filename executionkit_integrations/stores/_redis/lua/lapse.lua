-- Own keys: those of entries.lua for the hold's estimate, then the order in which holds lapsed.
local id, record, estimate = ARGV[1], ARGV[2], cjson.decode(ARGV[3])
local ORDER = KEYS[#KEYS]

local lease_end = tonumber(call('ZSCORE', LEASES, id))
if not lease_end or lease_end > now then return 0 end

call('HSET', LAPSED, id, record)
release(id)
book(estimate, FIRST_ENTRY_KEY)
local kept = {id}
for i, budget in ipairs(estimate[8]) do
  kept[i + 1] = share(budget, estimate, id)
  call('ZADD', LAPSED_SHARES, 0, kept[i + 1])
end
if call('RPUSH', ORDER, cjson.encode(kept)) > RECENT_IDS then
  local oldest = cjson.decode(call('LPOP', ORDER))
  call('HDEL', LAPSED, oldest[1])
  if oldest[2] then call('ZREM', LAPSED_SHARES, unpack(oldest, 2)) end
end
return 1
