-- `Store.drop_expired` for one tree. Request: the caller's time as `now`, in seconds.
-- Returns whether more may be left.
local SENDER_MS = 8 * 86400 * 1000 -- How long after its last write a process may resend one.

local due = dated_names(math.min(request.now, math.floor(now / 1000)), DROPS_AT_ONCE)
if not are_declared(due) then return {'declare', due} end

for _, name in ipairs(due) do
  call('UNLINK', key(name))
  call('ZREM', EXPIRY, key(name))
end
local gone = call('ZRANGEBYSCORE', SENDERS_SEEN, '-inf', now - SENDER_MS, 'LIMIT', 0, DROPS_AT_ONCE)
if gone[1] then
  call('HDEL', SENDERS, unpack(gone))
  call('ZREM', SENDERS_SEEN, unpack(gone))
end
return {'ok', math.max(#due, #gone) == DROPS_AT_ONCE and 1 or 0}
