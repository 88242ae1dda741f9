-- `Store.write` for one tree. Request: the `writes`, and the fields that writing.py explains.
-- Returns for each write its verdict, a space and its balances.
local CHECK_EVERY_MS = 60000

local stored_sender = call('HGET', SENDERS, request.sender)
local sender = {number = 0, checked = 0, ids = {}}
if stored_sender then sender = cmsgpack.unpack(stored_sender) end
-- A request that the network held up may repeat entries that are no longer remembered.
if request.number < sender.number then return {'overtaken', ''} end

-- Hosted servers often forbid CONFIG, and INFO says the same. If that is forbidden too, trust them.
local is_check_due = math.abs(now - sender.checked) > CHECK_EVERY_MS
if is_check_due then
  local info = redis.pcall('INFO', 'memory')
  local policy = type(info) == 'string' and string.match(info, 'maxmemory_policy:(allkeys%S*)')
  if policy then return {'evicts', policy} end
end

-- The ids that this sender has stored and may send again, as it has not had their reply.
local unconfirmed = {}
for _, id in ipairs(request.unconfirmed) do unconfirmed[id] = sender.ids[id] end

-- This is Limit.is_kept, which must run here for a reservation to take one round trip.
local function is_kept(limit, stored)
  local total, reserved, credits, override = unpack(stored)
  local cap = limit.max_cost
  if not limit.is_ceiling then
    if override ~= NO_OVERRIDE then cap = {plus(override, 0, 0)} end
    local is_blocked = override == NO_MONEY
    if cap and not is_blocked then cap = {plus(credits, cap[1], cap[2])} end
  end
  if not cap or not limit.need then return true end
  local high, low = plus(total, plus(reserved, unpack(limit.need)))
  return high < cap[1] or (high == cap[1] and low <= cap[2])
end

local function balances_of(limits)
  local balances = {}
  for i, limit in ipairs(limits) do balances[i] = balance(limit.budget, limit.period) end
  return balances
end

local function reserve(entry, balances)
  if call('HEXISTS', HOLDS, entry.id) == 1 or has_ended(entry.id) then return 'done' end
  for i, limit in ipairs(entry.limits) do
    if not is_kept(limit, balances[i]) then return 'refused' end
  end
  call('HSET', HOLDS, entry.id, entry.record)
  call('ZADD', LEASES, lease_end(entry.lease), entry.id)
  add_held(entry)
  return 'done'
end

local function put(entry)
  local counted -- For a correction: the only budgets that it may count in.
  if call('HDEL', HOLDS, entry.id) == 1 then
    call('ZREM', LEASES, entry.id)
    add_held(entry)
  else
    local revision, revisable = find_revisable(entry.id)
    if revision then
      if revision >= entry.revision then return 'done' end
      local earlier = take_off_revisable(entry, revisable)
      if entry.revision > SETTLED then counted = earlier end
    elseif entry.revision ~= SETTLED or unconfirmed[entry.id] or has_ended(entry.id) then
      return 'done'
    end
  end
  if entry.receipt and call('ZADD', RECEIPTS, 0, entry.credited .. ' ' .. entry.receipt) == 0 then
    return 'refused'
  end
  if entry.credit then add_credit(entry) end
  note_ended(entry.id)
  unconfirmed[entry.id] = true

  local budgets, tallies = {}, {}
  for _, part in ipairs(entry.parts) do
    if part.tally and (not counted or counted[part.budget]) then
      budgets[#budgets + 1], tallies[#tallies + 1] = part.budget, part.tally
    end
  end
  local rows = budgets[1] and add_shares(entry, budgets, tallies)
  if entry.is_provisional then keep_revisable(entry, budgets, tallies, rows) end
  return 'done'
end

local function make(write)
  if write.revision ~= LAPSED and call('ZCOUNT', LEASES, '-inf', now) > 0 then return 'overdue ' end
  if write.revision == OPEN then
    local balances = balances_of(write.limits)
    return reserve(write, balances) .. ' ' .. joined(balances)
  end
  local verdict = write.id and put(write) or 'done'
  for _, each in ipairs(write.labels or {}) do
    local is_new = call(each.replaces and 'HSET' or 'HSETNX', LABELS, each.budget, each.label) == 1
    if is_new then call('ZADD', BUDGETS, 0, each.budget) end
  end
  return verdict .. ' ' .. joined(balances_of(write.limits))
end

begin_writing()
local outcomes = {}
for i, write in ipairs(request.writes) do outcomes[i] = make(write) end

if is_check_due then
  sender.checked = now
  call('ZADD', SENDERS_SEEN, now, request.sender)
end
sender.number, sender.ids = request.number, unconfirmed
call('HSET', SENDERS, request.sender, cmsgpack.pack(sender))
return {'ok', outcomes}
