-- The small writes. Request: an `action`, which is one of these functions, and what that takes.
local actions = {}

function actions.renew()
  for _, id in ipairs(request.ids) do
    if (tonumber(call('ZSCORE', LEASES, id)) or now) > now then
      -- ZREM goes first because Redis allows it over maxmemory, where a live call must not lapse.
      call('ZREM', LEASES, id)
      call('ZADD', LEASES, lease_end(request.lease), id)
    end
  end
end

function actions.override()
  begin_writing()
  if not request.cap then return call('HDEL', OVERRIDES, request.budget) end
  call('HSET', OVERRIDES, request.budget, struct.pack(MONEY, unpack(request.cap)))
  call('ZADD', BUDGETS, 0, request.budget)
end

-- A budget's alert marks are one field among the period's totals, and expire with them.
function actions.mark()
  begin_writing()
  local totals, field = key('totals:' .. request.period), request.budget .. ' claims'
  local marks = cjson.decode(call('HGET', totals, field) or '{}')
  marks[request.name] = marks[request.name] or request.token
  call('HSET', totals, field, cjson.encode(marks))
  call('ZADD', BUDGETS, 0, request.budget)
  keep(totals, request.keep_until)
  return marks[request.name] == request.token
end

return {'ok', actions[request.action]() or 0}
