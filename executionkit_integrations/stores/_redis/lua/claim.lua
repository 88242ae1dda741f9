-- Own keys: the expiry times, the budgets, the period's totals.
-- Claims are kept beside the period's totals, so that they are dropped with them.
local budget, name, token, drop_time = unpack(cjson.decode(ARGV[1]))
local EXPIRY, BUDGETS, TOTALS = unpack(KEYS, FIRST_OWN_KEY)

local field = budget .. ' claims'
local claims = cjson.decode(call('HGET', TOTALS, field) or '{}')
if claims[name] then return claims[name] == token and 1 or 0 end

claims[name] = token
mark_format()
call('HSET', TOTALS, field, cjson.encode(claims))
call('ZADD', BUDGETS, 0, budget)
if drop_time then call('ZADD', EXPIRY, drop_time, TOTALS) end
return 1
