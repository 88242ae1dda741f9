-- Request: a `query`, which is one of these functions, and what that takes.
local queries = {}

-- An open hold is stored as its amounts, which the first release reads, and then its record.
local function open_record(id)
  return string.match(call('HGET', HOLDS, id) or '', '\n(.*)')
end

local function open_records(earliest_end, latest_end)
  local records = {}
  for _, id in ipairs(call('ZRANGEBYSCORE', LEASES, earliest_end, latest_end)) do
    records[#records + 1] = open_record(id)
  end
  return records
end

function queries.live() return open_records(now + 1, '+inf') end
function queries.overdue() return open_records('-inf', now) end
function queries.dated() return dated_names() end
function queries.lost() return lost end

function queries.balances()
  local balances = {}
  for i, account in ipairs(request.accounts) do balances[i] = balance(unpack(account)) end
  return {balances, queries.overdue()}
end

function queries.find()
  local lapsed = call('HGET', LAPSED, request.id)
  local record = open_record(request.id) or lapsed
  return {stage_of(request.id), record, lapsed and shares_left(lapsed)}
end

-- One page of lapsed holds, each as its record and its shares, after the next page's cursor.
function queries.lapsed()
  local cursor, entries = unpack(call('HSCAN', LAPSED, request.cursor, 'COUNT', request.count))
  local holds = {}
  for i = 1, #entries, 2 do
    local id, record = entries[i], entries[i + 1]
    if id ~= SEAL then holds[#holds + 1] = {record, shares_left(record)} end
  end
  return {cursor, holds}
end

-- One page of budgets' keys, and their fields in one hash.
function queries.budgets()
  local page = call('ZRANGEBYLEX', BUDGETS, request.start, request.stop, 'LIMIT', 0, request.count)
  return {page, page[1] and call('HMGET', key(request.hash), unpack(page)) or {}}
end

return {'ok', queries[request.query]()}
