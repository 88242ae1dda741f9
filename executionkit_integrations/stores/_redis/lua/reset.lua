-- Own keys: the shares of lapsed holds, each day's rows and their index, each period's totals.
-- `budgets` are neighbours in the order of their keys. `days` has the month, week and day of
-- each day to clear, and `hour` is false unless only that hour is cleared.
local budgets, first_day, last_day, hour, days, periods, to_zero = unpack(cjson.decode(ARGV[1]))
local LAPSED_SHARES = KEYS[FIRST_OWN_KEY]

local first = must_lapse_first()
if first then return first end

local totals = {}
for i, period in ipairs(periods) do totals[period] = KEYS[#KEYS - #periods + i] end
local wanted, claims = {}, {}
for i, budget in ipairs(budgets) do wanted[budget], claims[i] = true, budget .. ' claims' end
local from, to = '[' .. budgets[1] .. ' ', '(' .. budgets[#budgets] .. '!'

-- Deleting comes first: Redis allows it over maxmemory, and then lets the script finish.
for _, key in pairs(totals) do call('HDEL', key, unpack(claims)) end

for i, day in ipairs(days) do
  local rows, index = KEYS[FIRST_OWN_KEY + 2 * i - 1], KEYS[FIRST_OWN_KEY + 2 * i]
  for _, row in ipairs(call('ZRANGEBYLEX', index, from, to)) do
    local budget, row_hour = string.match(row, '^(%S+) (%S+)')
    if wanted[budget] and (not hour or tonumber(row_hour) == hour) then
      local tally = {struct.unpack(TALLY, call('HGET', rows, row))}
      call('HDEL', rows, row)
      call('ZREM', index, row)
      for _, period in ipairs({'all', day[1], day[2], day[3], 'H' .. row_hour}) do
        if totals[period] then subtract_if_kept(totals[period], budget, tally) end
      end
    end
  end
end
for _, period in ipairs(to_zero) do call('HDEL', totals[period], unpack(budgets)) end

for _, share in ipairs(call('ZRANGEBYLEX', LAPSED_SHARES, from, to)) do
  local budget, day, share_hour = string.match(share, '^(%S+) (%S+) (%S+)')
  local covered = first_day <= day and day <= last_day and (not hour or tonumber(share_hour) == hour)
  if wanted[budget] and covered then call('ZREM', LAPSED_SHARES, share) end
end
return 1
