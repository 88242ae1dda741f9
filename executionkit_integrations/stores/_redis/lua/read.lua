-- Request: a `query`, which is one of these functions, and what that takes.
local queries = {}

local function open_records(earliest_end, latest_end)
  local records = {}
  for i, id in ipairs(call('ZRANGEBYSCORE', LEASES, earliest_end, latest_end)) do
    records[i] = call('HGET', HOLDS, id)
  end
  return records
end

function queries.live() return open_records(now + 1, '+inf') end
function queries.overdue() return open_records('-inf', now) end
function queries.dated() return dated_names('+inf', -1) end

function queries.balances()
  local balances = {}
  for i, account in ipairs(request.accounts) do balances[i] = balance(unpack(account)) end
  return {joined(balances), queries.overdue()}
end

-- One page of budgets' keys, their fields in one hash, and the last key if more may follow.
local function page_of_budgets()
  local page = call('ZRANGEBYLEX', BUDGETS, request.start, request.stop, 'LIMIT', 0, request.count)
  local fields = page[1] and call('HMGET', key(request.hash), unpack(page)) or {}
  return page, fields, page[request.count] or false
end

function queries.labels()
  local page, labels, last = page_of_budgets()
  for i = 1, #page do labels[i] = labels[i] or '' end
  return {last, table.concat(page, '\n'), table.concat(labels, '\n')}
end

function queries.totals()
  local page, totals, last = page_of_budgets()
  for i = 1, #page do totals[i] = totals[i] or ZERO end
  return {last, table.concat(page, '\n'), table.concat(totals)}
end

-- A `Ranking` of one page of the descendants of `parent`, with at least the `most` dearest.
function queries.ranking()
  local page, totals, last = page_of_budgets()
  local sum, is_flat, costs, sorted = no_tally(), true, {}, {}
  for i, total in ipairs(totals) do
    if total and total ~= ZERO then
      if string.find(page[i], '/', #request.parent + 2, true) then
        is_flat = false
      else
        local high, low = struct.unpack(MONEY, total)
        costs[i] = high * LIMB + low
        sorted[#sorted + 1] = costs[i]
        add_tally(sum, total)
      end
    end
  end
  table.sort(sorted)
  local least = sorted[#sorted - request.most + 1] or -1
  -- Of equal costs the first keys win. Costs from 2^53 are rounded, so the caller compares those.
  local ties_left = least < 2^53 and request.most or math.huge
  local keys, tallies = {}, {}
  for i = 1, #page do
    local cost = costs[i] or -math.huge
    if cost == least then ties_left = ties_left - 1 end
    if cost > least or (cost == least and ties_left >= 0) then
      keys[#keys + 1], tallies[#tallies + 1] = page[i], totals[i]
    end
  end
  return {last, table.concat(keys, '\n'), table.concat(tallies), #sorted, pack_tally(sum), is_flat}
end

return {'ok', queries[request.query]()}
