-- Booking an entry, and taking one back.
-- An entry is [day, hour, row's hour, keep_until, drop times, model, step, budgets, tallies, labels].
-- Its keys, from KEYS[at] on: the day's rows, their index, its steps, then the five totals.
local EXPIRY, BUDGETS, LABELS, LAPSED_SHARES = unpack(KEYS, FIRST_OWN_KEY, FIRST_OWN_KEY + 3)
local FIRST_ENTRY_KEY, KEYS_PER_ENTRY = FIRST_OWN_KEY + 4, 8

local function keep(key, until_time)
  if until_time > (tonumber(call('ZSCORE', EXPIRY, key)) or -math.huge) then
    call('ZADD', EXPIRY, until_time, key)
  end
end

-- A row's name is "budget hour model step". This gives all but the budget.
local function row_name(entry, steps, admit)
  local step = entry[7]
  if call('SISMEMBER', steps, step) == 0 then
    if call('SCARD', steps) >= MAX_STEPS_PER_DAY then
      step = OTHER_STEPS
    elseif admit then
      call('SADD', steps, step)
    end
  end
  return ' ' .. entry[3] .. ' ' .. entry[6] .. ' ' .. step
end

-- A budget's share of a lapsed hold's estimate. A reset removes it, so it is not taken back.
local function share(budget, entry, id)
  return budget .. ' ' .. entry[1] .. ' ' .. entry[2] .. ' ' .. id
end

-- Returns whether anything new was stored, which is when to look for something old.
local function book(entry, at)
  local keep_until, budgets, tallies, labels = entry[4], entry[8], entry[9], entry[10]
  local rows, index, steps = KEYS[at], KEYS[at + 1], KEYS[at + 2]
  local grew = false
  if budgets[1] then
    for period = 1, 5 do
      local key, fields = KEYS[at + 2 + period], {}
      local stored = call('HMGET', key, unpack(budgets))
      for i, budget in ipairs(budgets) do
        fields[2 * i - 1], fields[2 * i] = budget, add_tally(stored[i], tallies[i], 1)
        if period == 1 and not stored[i] then call('ZADD', BUDGETS, 0, budget) end
      end
      if call('HSET', key, unpack(fields)) > 0 and period > 1 then
        keep(key, entry[5][period])
        grew = true
      end
    end
    local name = row_name(entry, steps, true)
    for i, budget in ipairs(budgets) do
      local row = budget .. name
      if call('HSET', rows, row, add_tally(call('HGET', rows, row), tallies[i], 1)) > 0 then
        call('ZADD', index, 0, row)
        grew = true
      end
    end
    if keep_until > (tonumber(call('ZSCORE', EXPIRY, rows)) or -math.huge) then
      call('ZADD', EXPIRY, keep_until, rows, keep_until, index, keep_until, steps)
    end
  end
  if labels[1] and call('HSET', LABELS, unpack(labels)) > 0 then
    for i = 1, #labels, 2 do call('ZADD', BUDGETS, 0, labels[i]) end
  end
  return grew
end

local function take_back(entry, at, id)
  local name = row_name(entry, KEYS[at + 2], false)
  for i, budget in ipairs(entry[8]) do
    if call('ZREM', LAPSED_SHARES, share(budget, entry, id)) > 0 then
      subtract_if_kept(KEYS[at], budget .. name, entry[9][i])
      for period = 1, 5 do subtract_if_kept(KEYS[at + 2 + period], budget, entry[9][i]) end
    end
  end
end
