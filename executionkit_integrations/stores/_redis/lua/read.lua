-- Own keys: each account's totals. An account is [budget, period].
-- Returns the overdue holds, then each account's total and what is reserved in it.
local accounts = cjson.decode(ARGV[1])

local reply = {overdue_records(-1)}
for i, account in ipairs(accounts) do
  reply[2 * i] = call('HGET', KEYS[FIRST_OWN_KEY + i - 1], account[1])
  reply[2 * i + 1] = call('HGET', RESERVED, account[1] .. ' ' .. account[2])
end
return reply
