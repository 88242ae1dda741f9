-- Sums one page of rows. Request: `days`; the range of rows' names, `start` and `stop`; `count`,
-- the most rows to read of one day; and a `Selection`'s `by`, `hour` and `deepest`.
-- Returns the last row's name if there may be more, the groups' names as "day budget model step",
-- and their tallies.

-- The page ends at the same name on every day, so that a budget's days are summed together.
local stop, last_name = request.stop, false
for _, day in ipairs(request.days) do
  local index = key('index:' .. day)
  local name = call('ZRANGEBYLEX', index, request.start, stop, 'LIMIT', request.count - 1, 1)[1]
  if name then stop, last_name = '[' .. name, name end
end

local by, hour = request.by, request.hour
local too_deep = '^' .. string.rep('[^/ ]*/', request.deepest + 1)

-- The group that a row counts in, or false if the row is not wanted.
local function group_of(row)
  local budget, row_hour, model, step = string.match(row, '^(%S+) (%S+) (%S*) (%S*)')
  if (hour and tonumber(row_hour) ~= hour) or string.find(budget, too_deep) then return false end
  return budget .. ' ' .. (by.model and model or '') .. ' ' .. (by.step and step or '')
end

local names, tallies = {}, {}
local sum_of_row, sum_of_group = {}, {}

local function finish_sums(day)
  for group, sum in pairs(sum_of_group) do
    names[#names + 1], tallies[#tallies + 1] = day .. ' ' .. group, pack_tally(sum)
  end
  sum_of_row, sum_of_group = {}, {}
end

for _, day in ipairs(request.days) do
  local rows = call('ZRANGEBYLEX', key('index:' .. day), request.start, stop)
  local stored = rows[1] and call('HMGET', key('rows:' .. day), unpack(rows))
  for i = 1, #rows do
    -- The same names come back day after day, so each is taken apart only once.
    local sum = sum_of_row[rows[i]]
    if sum == nil then
      local group = group_of(rows[i])
      sum = group and (sum_of_group[group] or no_tally())
      if group then sum_of_group[group] = sum end
      sum_of_row[rows[i]] = sum
    end
    if sum and stored[i] then add_tally(sum, stored[i]) end
  end
  if by.day then finish_sums(day) end
end
finish_sums('')
return {'ok', {last_name, table.concat(names, '\n'), table.concat(tallies)}}
