-- Own keys: each limit's totals.
-- Returns 1 or 0 for whether the hold was taken, then each limit's spent and reserved.
local id, record = ARGV[1], ARGV[4]
local lease, limits = unpack(cjson.decode(ARGV[2])) -- A limit is [budget, period, high, low].
local held = ARGV[3]

local first = must_lapse_first()
if first then return first end

local fits, reply = true, {''}
for i, limit in ipairs(limits) do
  local spent_high, spent_low = money(call('HGET', KEYS[FIRST_OWN_KEY + i - 1], limit[1]))
  local held_high, held_low = money(call('HGET', RESERVED, limit[1] .. ' ' .. limit[2]))
  local high, low = carry(spent_high + held_high, spent_low + held_low)
  if high > limit[3] or (high == limit[3] and low > limit[4]) then fits = false end
  reply[i + 1] = struct.pack('<dddd', spent_high, spent_low, held_high, held_low)
end

local known = call('HEXISTS', HOLDS, id) + call('HEXISTS', LAPSED, id)
  + call('SISMEMBER', ENDED, id) + call('SISMEMBER', ENDED_EARLIER, id) > 0
if fits and not known then
  mark_format()
  call('HSET', HOLDS, id, held .. '\n' .. record)
  call('ZADD', LEASES, now + lease, id)
  add_reserved(cjson.decode(held), 1)
end
reply[1] = (fits or known) and '1' or '0'
return table.concat(reply)
