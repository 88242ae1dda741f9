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

-- One page of budgets' keys, and their fields in one hash. Each list comes as one string, as the
-- client is slow to read many short ones.
function queries.budgets()
  local page = call('ZRANGEBYLEX', BUDGETS, request.start, request.stop, 'LIMIT', 0, request.count)
  local fields = page[1] and call('HMGET', key(request.hash), unpack(page)) or {}
  local is_labels = request.hash == 'labels'
  for i = 1, #page do fields[i] = fields[i] or (is_labels and '' or ZERO) end
  return {table.concat(page, '\n'), table.concat(fields, is_labels and '\n' or '')}
end

return {'ok', queries[request.query]()}
