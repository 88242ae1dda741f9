-- Own keys: the expiry times, then the keys to drop if they are still old enough.
local time = tonumber(ARGV[1])
local EXPIRY = KEYS[FIRST_OWN_KEY]

for at = FIRST_OWN_KEY + 1, #KEYS do
  if (tonumber(call('ZSCORE', EXPIRY, KEYS[at])) or math.huge) <= time then
    call('UNLINK', KEYS[at])
    call('ZREM', EXPIRY, KEYS[at])
  end
end
return 1
