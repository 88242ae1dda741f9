-- Stops a script whose keys are foreign, of a newer format, lost, or not all declared.
--
-- Redis removes a key when it is evicted, and also when its last entry goes. To tell these apart,
-- each key that matters holds an entry, SEAL, that is never removed, and is listed in the
-- inventory. A listed key with no seal was lost, even if an older worker has since made it anew.
local SEALED_TYPES = {
  totals = 'hash', credits = 'hash', rows = 'hash', index = 'zset', expiry = 'zset',
  budgets = 'zset', labels = 'hash', overrides = 'hash', receipts = 'zset', reserved = 'hash',
  lapsed = 'hash', ['lapsed-shares'] = 'zset',
}
local NEVER = 1e15 -- A time in the expiry list.
local ALL_TIME = key('totals:all')

local function is_dated(name) return name ~= kind_of(name) and not string.find(name, ':all$') end

local function has_seal(name)
  if SEALED_TYPES[kind_of(name)] == 'hash' then return call('HEXISTS', key(name), SEAL) == 1 end
  return call('ZSCORE', key(name), SEAL) ~= false
end

local function seal(name)
  if SEALED_TYPES[kind_of(name)] == 'hash' then
    call('HSET', key(name), SEAL, '')
  else
    call('ZADD', key(name), name == 'expiry' and NEVER or 0, SEAL)
  end
  call('SADD', INVENTORY, name)
end

-- Whether keys that have no format key beside them hold something that only we would write.
local function look_like_ours()
  local root_total = redis.pcall('HGET', ALL_TIME, string.match(PREFIX, '{(.*)}'))
  if type(root_total) == 'string' and #root_total == #ZERO then return true end
  local hold_id = redis.pcall('ZRANGE', LEASES, 0, 0)[1]
  if hold_id and redis.pcall('HEXISTS', HOLDS, hold_id) == 1 then return true end
  return redis.pcall('SISMEMBER', INVENTORY, 'format') == 1
end

-- Names of keys. `apply` seals those of the unsealed that exist when it ends.
local lost, unsealed = {}, {}

local format = redis.pcall('GET', FORMAT)
if format and format ~= VERSION then
  return {'format', type(format) == 'string' and tonumber(format) and format or 'foreign'}
elseif not format then
  local is_used = false
  for _, declared in ipairs(KEYS) do is_used = is_used or call('EXISTS', declared) == 1 end
  if is_used and not look_like_ours() then return {'format', 'foreign'} end
  if is_used then lost[1] = 'format' end
end

-- Only the server knows which days and periods are stored, so it asks the caller to declare them.
local has_all_time = call('EXISTS', ALL_TIME) == 1
local dated = (request.needs_dated_keys or not has_all_time) and dated_names() or {}
if dated[1] then
  local is_declared = {}
  for _, declared in ipairs(KEYS) do is_declared[declared] = true end
  for _, name in ipairs(dated) do
    if not is_declared[key(name)] then return {'declare', dated} end
  end
end

-- The first release seals nothing, but it too never has rows without all-time totals.
local has_rows = false
for _, name in ipairs(dated) do
  has_rows = has_rows or (kind_of(name) == 'rows' and call('EXISTS', key(name)) == 1)
end

local sealable = {}
for _, declared in ipairs(KEYS) do
  local name = name_of(declared)
  if SEALED_TYPES[kind_of(name)] then sealable[#sealable + 1] = name end
end

for i, is_listed in ipairs(call_in_parts('SMISMEMBER', INVENTORY, sealable)) do
  local name = sealable[i]
  if is_listed == 0 then
    local is_lost = name == 'totals:all' and has_rows and not has_all_time
    table.insert(is_lost and lost or unsealed, name)
  elseif not has_seal(name) then
    -- An older worker drops an expired key without taking it off the inventory.
    local is_lost = not is_dated(name) or call('ZSCORE', EXPIRY, key(name))
    table.insert(is_lost and lost or unsealed, name)
  end
end

-- Each open hold has one lease, so these two keys need no seals.
local hold_count, lease_count = call('HLEN', HOLDS), call('ZCARD', LEASES)
if hold_count ~= lease_count then
  lost[#lost + 1] = hold_count < lease_count and 'holds' or 'leases'
end

if lost[1] and not request.ignores_losses then return {'lost', lost} end
