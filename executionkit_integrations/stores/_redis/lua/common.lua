-- The start of every script. scripts.py joins these files, so each sees the locals of those before.
-- KEYS are all the keys that a script may touch, and ARGV[1] is its request.
-- A script replies with a status and a value: 'ok', 'format', 'declare' or 'lost'.
-- Redis cannot roll back, so each script makes all its checks before its first write.
local call = redis.call
local request = cjson.decode(ARGV[1])
local PREFIX = string.match(KEYS[1], '^(.*)format$')

local function key(name) return PREFIX .. name end
local function name_of(full_key) return string.sub(full_key, #PREFIX + 1) end
local function kind_of(name) return string.match(name, '^[^:]*') end

-- Calls a command for many entries, of which Lua can pass only a few thousand at once.
-- If it replies for each entry, this returns those replies.
local function call_in_parts(command, target, entries)
  local replies = {}
  for first = 1, #entries, 1000 do
    local part = call(command, target, unpack(entries, first, math.min(first + 999, #entries)))
    if type(part) == 'table' then
      for i = 1, #part do replies[first + i - 1] = part[i] end
    end
  end
  return replies
end

local FORMAT, INVENTORY, EXPIRY = key('format'), key('inventory'), key('expiry')
local HOLDS, LEASES, RESERVED = key('holds'), key('leases'), key('reserved')
local ENDED, ENDED_EARLIER = key('ended'), key('ended-earlier')
local LAPSED, LAPSED_SHARES, LAPSED_ORDER = key('lapsed'), key('lapsed-shares'), key('lapsed-order')
local BUDGETS, LABELS = key('budgets'), key('labels')
local OVERRIDES, RECEIPTS = key('overrides'), key('receipts')

-- Leases follow the server's clock, in milliseconds, so the callers' clocks need not agree.
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Money is two numbers, high * LIMB + low with 0 <= low < LIMB, as Lua is exact only to 2^53.
-- A tally is two amounts of money and nine counts.
local MONEY, TALLY = '<dd', '<ddddddddddddd'
local ZERO = string.rep('\0', 13 * 8)

local function carry(high, low)
  if low >= LIMB then return high + 1, low - LIMB end
  if low < 0 then return high - 1, low + LIMB end
  return high, low
end

-- The two numbers of the money at the start of a packed amount or tally, plus those given.
local function plus(packed, high, low)
  local packed_high, packed_low = struct.unpack(MONEY, packed or ZERO)
  return carry(packed_high + high, packed_low + low)
end

-- Adds a packed tally to a table of thirteen numbers. A report does this for millions of rows,
-- which is why it has no loop.
local function add_tally(sum, packed)
  local a, b, c, d, e, f, g, h, i, j, k, l, m = struct.unpack(TALLY, packed)
  sum[1], sum[2] = carry(sum[1] + a, sum[2] + b)
  sum[3], sum[4] = carry(sum[3] + c, sum[4] + d)
  sum[5], sum[6], sum[7] = sum[5] + e, sum[6] + f, sum[7] + g
  sum[8], sum[9], sum[10] = sum[8] + h, sum[9] + i, sum[10] + j
  sum[11], sum[12], sum[13] = sum[11] + k, sum[12] + l, sum[13] + m
  return sum
end

local function no_tally() return {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0} end
local function pack_tally(numbers) return struct.pack(TALLY, unpack(numbers, 1, 13)) end

-- Adds an amount to each of these fields. One that comes to zero is removed.
local function add_money(hash, fields, amount)
  local changed, emptied = {}, {}
  for i, stored in ipairs(call('HMGET', hash, unpack(fields))) do
    local high, low = plus(stored, amount[1], amount[2])
    if high == 0 and low == 0 then
      emptied[#emptied + 1] = fields[i]
    else
      changed[#changed + 1] = fields[i]
      changed[#changed + 1] = struct.pack(MONEY, high, low)
    end
  end
  if changed[1] then call('HSET', hash, unpack(changed)) end
  if emptied[1] then call('HDEL', hash, unpack(emptied)) end
end

local function add_reserved(budget, periods, amount)
  local fields = {}
  for i, period in ipairs(periods) do fields[i] = budget .. ' ' .. period end
  add_money(RESERVED, fields, amount)
end

-- An account's tally, reserved amount, override and credits, each packed or false.
local function balance(budget, period)
  return {
    call('HGET', key('totals:' .. period), budget),
    call('HGET', RESERVED, budget .. ' ' .. period),
    call('HGET', OVERRIDES, budget),
    call('HGET', key('credits:' .. period), budget),
  }
end

local function stage_of(id)
  if call('HEXISTS', HOLDS, id) == 1 then return 'open' end
  if call('HEXISTS', LAPSED, id) == 1 then return 'lapsed' end
  local is_ended = call('SISMEMBER', ENDED, id) == 1 or call('SISMEMBER', ENDED_EARLIER, id) == 1
  return is_ended and 'ended' or 'new'
end

-- Each share of a lapsed hold is an entry "budget day hour id". The first release's reset removes
-- these entries and leaves the hold's record as it is.
local function shares_in(record)
  local id, _, _, _, estimate = unpack(cjson.decode(record))
  local day, hour, _, _, _, _, tallies = unpack(estimate)
  local shares = {}
  for i, tally in ipairs(tallies) do shares[i] = table.concat({tally[1], day, hour, id}, ' ') end
  return shares
end

local function shares_left(record)
  local left = {}
  for _, share in ipairs(shares_in(record)) do
    if call('ZSCORE', LAPSED_SHARES, share) then left[#left + 1] = share end
  end
  return left
end

-- The names of the keys that belong to one day or period.
local function dated_names()
  local names = {}
  for _, dated in ipairs(call('ZRANGE', EXPIRY, 0, -1)) do
    if dated ~= SEAL then names[#names + 1] = name_of(dated) end
  end
  return names
end
