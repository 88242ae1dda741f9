-- The changes of stores/_changes.py that remove something.
-- Each starts with a deletion, so that Redis runs it over maxmemory too.

-- The ids of the stored days or periods that have a key of this kind.
local function stored_ids(kind)
  local ids = {}
  for _, name in ipairs(dated) do ids[#ids + 1] = string.match(name, '^' .. kind .. ':(.*)') end
  return ids
end

local function stored_periods(kind)
  local periods = stored_ids(kind)
  periods[#periods + 1] = 'all'
  return periods
end

-- Lua can pass only a few thousand arguments at once.
local function call_in_parts(command, target, entries)
  for first = 1, #entries, 1000 do
    call(command, target, unpack(entries, first, math.min(first + 999, #entries)))
  end
end

-- The range of the entries that start with a budget's key and a space. "!" follows " ".
local function entries_of(budget) return '[' .. budget .. ' ', '(' .. budget .. '!' end

-- What has been taken out of rows, by period and budget. A month's reset takes out many days in a
-- row, and each total is then written once.
local taken_out = {}

local function note_taken_out(period, budget, packed)
  taken_out[period] = taken_out[period] or {}
  taken_out[period][budget] = add_tally(taken_out[period][budget] or no_tally(), packed)
end

local function subtract_taken_out()
  for period, tallies in pairs(taken_out) do
    for budget, tally in pairs(tallies) do
      for i, number in ipairs(tally) do tally[i] = -number end
      add_to_field(key('totals:' .. period), budget, tally, true)
    end
    taken_out[period] = nil
  end
end

function changes.take_out_rows(change)
  local rows, index = key('rows:' .. change.day), key('index:' .. change.day)
  if call('EXISTS', index) == 0 then return end
  local has_totals, removed = {}, {}
  for _, period in ipairs(stored_periods('totals')) do has_totals[period] = true end
  for _, budget in ipairs(change.budgets) do
    for _, row in ipairs(call('ZRANGEBYLEX', index, entries_of(budget))) do
      local hour = string.match(row, ' (%S+)')
      if not change.hour or tonumber(hour) == change.hour then
        local packed = call('HGET', rows, row) or ZERO
        for _, period in ipairs({'H' .. hour, unpack(change.periods)}) do
          if has_totals[period] then note_taken_out(period, budget, packed) end
        end
        removed[#removed + 1] = row
      end
    end
  end
  call_in_parts('HDEL', rows, removed)
  call_in_parts('ZREM', index, removed)
end

function changes.clear_totals(change)
  for _, kind in ipairs({'totals', 'credits'}) do
    for _, period in ipairs(change.periods or stored_periods(kind)) do
      call_in_parts('HDEL', key(kind .. ':' .. period), change.budgets)
    end
  end
end

function changes.delete_rows(change)
  for _, day in ipairs(stored_ids('rows')) do
    local rows, index = key('rows:' .. day), key('index:' .. day)
    local removed = {}
    for _, budget in ipairs(change.budgets) do
      for _, row in ipairs(call('ZRANGEBYLEX', index, entries_of(budget))) do
        removed[#removed + 1] = row
      end
    end
    call_in_parts('HDEL', rows, removed)
    call_in_parts('ZREM', index, removed)
  end
end

function changes.delete_marks(change)
  local fields = {}
  for i, budget in ipairs(change.budgets) do fields[i] = budget .. ' claims' end
  for _, period in ipairs(stored_periods('totals')) do
    call_in_parts('HDEL', key('totals:' .. period), fields)
  end
end

function changes.delete_names(change)
  call_in_parts('ZREM', BUDGETS, change.budgets)
  call_in_parts('HDEL', LABELS, change.budgets)
  call_in_parts('HDEL', OVERRIDES, change.budgets)
  for _, budget in ipairs(change.budgets) do
    call('ZREMRANGEBYLEX', RECEIPTS, entries_of(budget))
  end
  -- The first release lists a lapsed hold's budgets after its id. Only the id is needed.
  for i, entry in ipairs(call('LRANGE', LAPSED_ORDER, 0, -1)) do
    if string.find(entry, ',', 1, true) then
      call('LSET', LAPSED_ORDER, i - 1, cjson.encode({cjson.decode(entry)[1]}))
    end
  end
end

function changes.delete_tree()
  local budget_count = call('ZCARD', BUDGETS) - (has_seal('budgets') and 1 or 0)
  if budget_count > 0 or call('HLEN', HOLDS) > 0 then return end
  for _, declared in ipairs(KEYS) do call('UNLINK', declared) end
end

-- A key that was not declared is not dropped, but returned for the caller to declare.
local expired = {}

function changes.drop_expired(change)
  local time = math.min(change.now, math.floor(now / 1000))
  local due = call('ZRANGEBYSCORE', EXPIRY, '-inf', time, 'LIMIT', 0, DROPS_AT_ONCE)
  for _, dated_key in ipairs(due) do
    if change.names and change.names[name_of(dated_key)] then
      call('UNLINK', dated_key)
      call('ZREM', EXPIRY, dated_key)
      call('SREM', INVENTORY, name_of(dated_key))
    else
      expired[#expired + 1] = name_of(dated_key)
    end
  end
end
