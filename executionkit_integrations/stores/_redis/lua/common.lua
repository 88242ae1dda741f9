-- The start of every script. scripts.py joins these files, so each sees the locals of those before.
-- KEYS are all the keys that a script may touch, and ARGV[1] is its request.
-- A script replies with a status and a value. With any status but 'ok', it has changed nothing:
-- Redis cannot roll back, so each script makes all its checks before its first write.
local call = redis.call
local request = cjson.decode(ARGV[1])
local FORMAT = KEYS[1]
local PREFIX = string.sub(FORMAT, 1, -#'format' - 1)

local function key(name) return PREFIX .. name end

local BUDGETS, LABELS, EXPIRY = key('budgets'), key('labels'), key('expiry')
local HOLDS, LEASES, RESERVED = key('holds'), key('leases'), key('reserved')
local OVERRIDES, RECEIPTS = key('overrides'), key('receipts')
local SENDERS, SENDERS_SEEN = key('senders'), key('senders-seen')
local REVISABLE = {
  key('estimates'), key('estimates-earlier'), key('provisional'), key('provisional-earlier'),
}

local format = redis.pcall('GET', FORMAT)
if format ~= VERSION and format ~= '1' and (format or call('EXISTS', unpack(KEYS)) > 0) then
  return {'format', type(format) == 'string' and string.match(format, '^%d+$') or ''}
end

-- Leases follow the server's clock, in milliseconds, so the callers' clocks need not agree.
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local function lease_end(seconds) return now + math.floor(seconds * 1000) end

-- Over maxmemory, Redis refuses a script whose first write adds data, and lets any other finish.
-- So a script that adds data calls this first, and then makes all its changes or none.
local function begin_writing() call('SET', FORMAT, VERSION) end

-- The names of the keys of days and periods that may be dropped by this time, in seconds.
local function dated_names(time, most)
  local names = {}
  for _, dated in ipairs(call('ZRANGEBYSCORE', EXPIRY, '-inf', time, 'LIMIT', 0, most)) do
    names[#names + 1] = string.match(dated, '}:(.*)') -- Format 1 also has a member that is no key.
  end
  return names
end

-- Only the server knows which days and periods are stored, so it may ask the caller to declare them.
local function are_declared(names)
  local is_declared = {}
  for _, declared in ipairs(KEYS) do is_declared[declared] = true end
  for _, name in ipairs(names) do
    if not is_declared[key(name)] then return false end
  end
  return true
end

-- Money is two numbers, high * LIMB + low with 0 <= low < LIMB, as Lua is exact only to 2^53.
-- A tally is two amounts of money and nine counts.
local MONEY, TALLY = '<dd', '<ddddddddddddd'
local ZERO = string.rep('\0', 13 * 8)
local NO_MONEY, NO_OVERRIDE = struct.pack(MONEY, 0, 0), struct.pack(MONEY, -1, 0)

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
  local a, b, c, d, e, f, g, h, i, j, k, l, m = struct.unpack(TALLY, packed or ZERO)
  sum[1], sum[2] = carry(sum[1] + a, sum[2] + b)
  sum[3], sum[4] = carry(sum[3] + c, sum[4] + d)
  sum[5], sum[6], sum[7] = sum[5] + e, sum[6] + f, sum[7] + g
  sum[8], sum[9], sum[10] = sum[8] + h, sum[9] + i, sum[10] + j
  sum[11], sum[12], sum[13] = sum[11] + k, sum[12] + l, sum[13] + m
  return sum
end

local function no_tally() return {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0} end
local function pack_tally(numbers) return struct.pack(TALLY, unpack(numbers)) end

-- Takes a packed tally off a total or a row, unless that has expired or been cleared since.
local function subtract_tally(hash, field, packed)
  local stored = call('HGET', hash, field)
  if not stored then return end
  local negative = add_tally(no_tally(), packed)
  for place, number in ipairs(negative) do negative[place] = -number end
  local rest = add_tally(negative, stored)
  if rest[1] >= 0 then call('HSET', hash, field, pack_tally(rest)) end
end

-- Adds an amount to each of these fields. One that comes to zero or less is removed.
local function add_money(hash, fields, amount_high, amount_low)
  local changed, emptied = {}, {}
  for i, stored in ipairs(call('HMGET', hash, unpack(fields))) do
    local high, low = plus(stored, amount_high, amount_low)
    if high < 0 or high + low == 0 then
      emptied[#emptied + 1] = fields[i]
    else
      changed[#changed + 1] = fields[i]
      changed[#changed + 1] = struct.pack(MONEY, high, low)
    end
  end
  if changed[1] then call('HSET', hash, unpack(changed)) end
  if emptied[1] then call('HDEL', hash, unpack(emptied)) end
end

-- An account's tally, reserved amount, credits and override, each packed.
local function balance(budget, period)
  return {
    call('HGET', key('totals:' .. period), budget) or ZERO,
    call('HGET', RESERVED, budget .. ' ' .. period) or NO_MONEY,
    call('HGET', key('credits:' .. period), budget) or NO_MONEY,
    call('HGET', OVERRIDES, budget) or NO_OVERRIDE,
  }
end

-- As one string, because the client is slow to read many short ones.
local function joined(balances)
  local texts = {}
  for i, parts in ipairs(balances) do texts[i] = table.concat(parts) end
  return table.concat(texts)
end

-- The range of a sorted set's members that start with these words and a space. "!" follows " ".
local function starting_with(words) return '[' .. words .. ' ', '(' .. words .. '!' end
