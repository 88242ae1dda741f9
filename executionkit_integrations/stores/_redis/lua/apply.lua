-- Request: `checks` and `changes`, each with its `kind`.
-- Returns the position of the first check that failed or else 0, each limit's balance, and the
-- names of keys that have expired.
local failed = 0
for position, check in ipairs(request.checks) do
  if not checks[check.kind](check) and failed == 0 then failed = position end
end
if failed > 0 then return {'ok', {failed, balances, {}}} end

for _, change in ipairs(request.changes) do changes[change.kind](change) end

for _, name in ipairs(unsealed) do
  if call('EXISTS', key(name)) == 1 then seal(name) end
end
if not format and call('EXISTS', INVENTORY, HOLDS, ENDED) > 0 then
  call('SET', FORMAT, VERSION)
  call('SADD', INVENTORY, 'format')
end
return {'ok', {0, balances, expired}}
