-- `Store.clear`. Request: the `budgets`, the fields of a `Clearing`, and whether it has the root.
if not format then return {'ok', 0} end
local budgets = request.budgets

local dated = dated_names('+inf', -1)
if not are_declared(dated) then return {'declare', dated} end
local stored_ids = {totals = {'all'}, credits = {'all'}, rows = {}, steps = {}}
local is_stored = {['totals:all'] = true}
for _, name in ipairs(dated) do
  is_stored[name] = true
  local kind, id = string.match(name, '^(%a+):(.*)')
  if stored_ids[kind] then table.insert(stored_ids[kind], id) end
end

local function delete_fields(kind, periods, fields)
  for _, period in ipairs(periods) do call('HDEL', key(kind .. ':' .. period), unpack(fields)) end
end

local function clear_rows(budget, day, periods)
  local rows, index = key('rows:' .. day), key('index:' .. day)
  local start = request.hour and budget .. ' ' .. request.hour or budget
  for _, row in ipairs(call('ZRANGEBYLEX', index, starting_with(start))) do
    local tally = periods and call('HGET', rows, row)
    if tally then
      for _, period in ipairs({'H' .. string.match(row, ' (%S+)'), unpack(periods)}) do
        local totals = 'totals:' .. period
        if is_stored[totals] then subtract_tally(key(totals), budget, tally) end
      end
    end
    call('HDEL', rows, row)
    call('ZREM', index, row)
  end
end

-- A later revision must not take off a share that has been erased. entries.lua has their form.
local function clear_shares(revisable, start)
  local of_the_hour = request.hour and call('ZRANGEBYLEX', revisable, starting_with(start)) or {}
  call('ZREMRANGEBYLEX', revisable, starting_with(start))
  for _, member in ipairs(of_the_hour) do
    local name, data = string.match(member, '^(%S+ %S+ %S+ %S+ )(.*)')
    local share = cmsgpack.unpack(data)
    -- An hour's reset leaves a row that covers the whole day, but clears the hour's total.
    if string.match(share.row, ' (%S+)') == '0' then
      share.periods = {unpack(share.periods, 1, 4)}
      call('ZADD', revisable, 0, name .. cmsgpack.pack(share))
    end
  end
end

local function clear_period(budget, revisables)
  for day, periods in pairs(request.days) do
    if is_stored['rows:' .. day] then clear_rows(budget, day, periods) end
    local start = table.concat({budget, day, request.hour}, ' ')
    for _, revisable in ipairs(revisables) do clear_shares(revisable, start) end
  end
  for period, parts in pairs(request.credits) do
    local credits = key('credits:' .. period)
    for _, part in ipairs(parts) do
      local taken = call('HGET', key('credits:' .. part), budget)
      local high, low = plus(taken, 0, 0)
      if taken then add_money(credits, {budget}, -high, -low) end
    end
  end
end

local function clear_all_time(budget, revisables)
  for _, day in ipairs(stored_ids.rows) do clear_rows(budget, day) end
  for _, revisable in ipairs(revisables) do clear_shares(revisable, budget) end
end

local function forget()
  -- Format 1 left these behind, and some of them name budgets.
  call('UNLINK', key('inventory'), key('lapsed'), key('lapsed-shares'), key('lapsed-order'))
  call('ZREM', BUDGETS, '!:sealed', unpack(budgets))
  call('HDEL', LABELS, unpack(budgets))
  call('HDEL', OVERRIDES, unpack(budgets))
  for _, budget in ipairs(budgets) do call('ZREMRANGEBYLEX', RECEIPTS, starting_with(budget)) end
  if request.has_root then
    for _, day in ipairs(stored_ids.steps) do call('UNLINK', key('steps:' .. day)) end
  end
  if call('EXISTS', BUDGETS, HOLDS) == 0 then
    for _, declared in ipairs(KEYS) do call('UNLINK', declared) end
  end
end

-- The first write is a deletion, so that Redis runs this over maxmemory too.
local marks = {}
for i, budget in ipairs(budgets) do marks[i] = budget .. ' claims' end
delete_fields('totals', stored_ids.totals, marks)
begin_writing()

local revisables = {}
for _, revisable in ipairs(REVISABLE) do
  if call('EXISTS', revisable) == 1 then revisables[#revisables + 1] = revisable end
end
local clear = request.days and clear_period or clear_all_time
for _, budget in ipairs(budgets) do clear(budget, revisables) end
for _, kind in ipairs({'totals', 'credits'}) do
  delete_fields(kind, request.days and request.periods or stored_ids[kind], budgets)
end
if request.forgets then forget() end
return {'ok', 0}
