-- Puts back part of a lost key. Request: its `name`; `tallies` by budget, or `members`, to put in
-- it; and `is_last`. Until the last part, the key stays lost, and so no other script writes to it.
-- Returns 0 if another worker has already mended it.
local name = request.name

local is_still_lost = false
for _, each in ipairs(lost) do is_still_lost = is_still_lost or each == name end
if not is_still_lost then return {'ok', 0} end

-- The records of the open holds say what is reserved.
local function recount_holds()
  call('UNLINK', RESERVED)
  for _, id in ipairs(call('ZRANGE', LEASES, 0, -1)) do
    if call('HEXISTS', HOLDS, id) == 0 then call('ZREM', LEASES, id) end
  end
  for _, id in ipairs(call('HKEYS', HOLDS)) do
    call('ZADD', LEASES, 'NX', now + request.lease_ms, id)
    local periods, amounts = unpack(cjson.decode(string.match(call('HGET', HOLDS, id), '[^\n]*')))
    for _, amount in ipairs(amounts) do
      local budget, high, low = unpack(amount)
      add_reserved(budget, periods, {high, low})
    end
  end
  seal('reserved')
end

if name == 'format' then
  call('SET', FORMAT, VERSION)
elseif name == 'holds' or name == 'leases' or name == 'reserved' then
  recount_holds()
elseif name == 'expiry' then
  for _, listed in ipairs(call('SMEMBERS', INVENTORY)) do
    if is_dated(listed) then call('ZADD', EXPIRY, 'NX', NEVER, key(listed)) end
  end
  seal(name)
else
  call('SADD', INVENTORY, name)
  for budget, tally in pairs(request.tallies or {}) do
    call('HSET', key(name), budget, pack_tally(tally))
  end
  for _, member in ipairs(request.members or {}) do call('ZADD', key(name), 0, member) end
  if request.is_last then seal(name) end
end
return {'ok', 1}
