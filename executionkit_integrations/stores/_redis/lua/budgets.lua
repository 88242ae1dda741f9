-- Own keys: the budgets, their labels, their all-time totals.
-- Returns one page of budgets' keys, then their labels, then their totals.
local first, last, room = unpack(cjson.decode(ARGV[1]))
local BUDGETS, LABELS, TOTALS = unpack(KEYS, FIRST_OWN_KEY)

local budgets = call('ZRANGEBYLEX', BUDGETS, first, last, 'LIMIT', 0, room)
if not budgets[1] then return {{}, {}, {}} end
return {budgets, call('HMGET', LABELS, unpack(budgets)), call('HMGET', TOTALS, unpack(budgets))}
