-- How an entry moves the counters. _requests.py and writing.py say what an entry holds.

local function keep(dated_key, keep_until)
  if type(keep_until) == 'number' then call('ZADD', EXPIRY, 'GT', keep_until, dated_key) end
end

local function add_held(entry)
  for _, part in ipairs(entry.parts) do
    local fields = {}
    for i, period in ipairs(entry.periods) do fields[i] = part.budget .. ' ' .. period end
    if part.held then add_money(RESERVED, fields, unpack(part.held)) end
  end
end

local function add_credit(entry)
  call('ZADD', BUDGETS, 0, entry.credited)
  for i, period in ipairs(entry.periods) do
    add_money(key('credits:' .. period), {entry.credited}, unpack(entry.credit))
    keep(key('credits:' .. period), entry.periods_until[i])
  end
end

-- Adds each tally to the field at the same place. Returns whether any field is new.
local function add_tallies(hash, fields, tallies)
  local changed = {}
  for i, stored in ipairs(call('HMGET', hash, unpack(fields))) do
    changed[2 * i - 1] = fields[i]
    changed[2 * i] = pack_tally(add_tally({unpack(tallies[i])}, stored))
  end
  return call('HSET', hash, unpack(changed)) > 0
end

local function add_members(sorted_set, members)
  for _, member in ipairs(members) do call('ZADD', sorted_set, 0, member) end
end

-- Returns the names of the rows, each "budget hour model step".
local function add_shares(entry, budgets, tallies)
  for i, period in ipairs(entry.periods) do
    local totals = key('totals:' .. period)
    if add_tallies(totals, budgets, tallies) then
      keep(totals, entry.periods_until[i])
      if period == 'all' then add_members(BUDGETS, budgets) end
    end
  end

  local rows, index = key('rows:' .. entry.day), key('index:' .. entry.day)
  local steps, step = key('steps:' .. entry.day), entry.step
  if call('SISMEMBER', steps, step) == 0 then
    local has_room = call('SCARD', steps) < MAX_STEPS_PER_DAY
    if has_room then call('SADD', steps, step) else step = OTHER_STEPS end
  end
  local names = {}
  for i, budget in ipairs(budgets) do
    names[i] = table.concat({budget, entry.hour, entry.model, step}, ' ')
  end
  if add_tallies(rows, names, tallies) then add_members(index, names) end
  local time = entry.rows_until
  call('ZADD', EXPIRY, 'GT', time, rows, time, index, time, steps)
  return names
end

-- Returns whether the share was still there.
local function take_off_share(entry, budget, share)
  local rows = key('rows:' .. entry.day)
  if call('HEXISTS', rows, share.row) == 0 then return false end
  subtract_tally(rows, share.row, share.tally)
  for _, period in ipairs(share.periods) do
    subtract_tally(key('totals:' .. period), budget, share.tally)
  end
  return true
end
