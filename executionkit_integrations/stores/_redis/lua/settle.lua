-- Own keys: those of entries.lua for the entry and the estimate, if given, then the watched totals.
-- Returns what the watched budgets have spent, with any keys that are old enough to drop.
local id = ARGV[1]
local entry, estimate, watched = unpack(cjson.decode(ARGV[2]))

local first = must_lapse_first()
if first then return first end

local grew = false
if call('SISMEMBER', ENDED, id) + call('SISMEMBER', ENDED_EARLIER, id) == 0 then
  local lapsed = call('HGET', LAPSED, id)
  if lapsed and not estimate then return {'lapsed', lapsed} end

  -- Over maxmemory, Redis refuses a script at its first write that adds data, or not at all.
  mark_format()
  call('SADD', ENDED, id)
  if call('SCARD', ENDED) >= RECENT_IDS then
    call('UNLINK', ENDED_EARLIER)
    call('RENAME', ENDED, ENDED_EARLIER)
  end
  if lapsed then
    call('HDEL', LAPSED, id)
    take_back(estimate, FIRST_ENTRY_KEY + (entry and KEYS_PER_ENTRY or 0), id)
  else
    release(id)
  end
  grew = entry and book(entry, FIRST_ENTRY_KEY)
end

local spent = {}
for i, budget in ipairs(watched) do
  spent[i] = string.sub(call('HGET', KEYS[#KEYS - #watched + i], budget) or ZERO, 1, 16)
end
spent = table.concat(spent)
if grew then
  local old = call('ZRANGEBYSCORE', EXPIRY, '-inf', entry[2], 'LIMIT', 0, DROPS_AT_ONCE)
  if old[1] then return {'old', old, spent} end
end
return spent
