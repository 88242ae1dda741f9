-- The start of every script. Redis cannot roll back, so each script checks before it writes.
-- Money is two numbers, high * LIMB + low with 0 <= low < LIMB, as Lua is exact only to 2^53.
local FORMAT, HOLDS, LEASES, RESERVED, ENDED, ENDED_EARLIER, LAPSED = unpack(KEYS, 1, 7)
local FIRST_OWN_KEY = 8
local LIMB = 1e15
local MONEY, TALLY = '<dd', '<ddddddddddddd'
local call = redis.call

local format = redis.pcall('GET', FORMAT)
if format ~= VERSION and (format or call('EXISTS', unpack(KEYS)) > 0) then
  return {'format', type(format) == 'string' and tonumber(format) and format or 'foreign'}
end

local function mark_format()
  if not format then call('SET', FORMAT, VERSION) end
end

local function carry(high, low)
  if low >= LIMB then return high + 1, low - LIMB end
  if low < 0 then return high - 1, low + LIMB end
  return high, low
end

-- The money at the start of a packed amount or tally.
local function money(packed)
  if not packed then return 0, 0 end
  local high, low = struct.unpack(MONEY, packed)
  return high, low
end

-- Leases follow the server's clock, in milliseconds, so the callers' clocks need not agree.
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function records_of(ids)
  for i, id in ipairs(ids) do
    ids[i] = string.match(call('HGET', HOLDS, id), '\n(.*)')
  end
  return ids
end

local function overdue_records(limit)
  return records_of(call('ZRANGEBYSCORE', LEASES, '-inf', now, 'LIMIT', 0, limit))
end

-- Lapsing a hold touches keys that were not declared, so the caller is asked to do that first.
local function must_lapse_first()
  local records = overdue_records(100)
  return records[1] and {'overdue', records}
end
