-- Own keys: each day's rows and their index.
-- Returns, for one day after another, the names and tallies of one page of rows. The first day
-- goes on from `resume`.
local resume, first, last, room = unpack(cjson.decode(ARGV[1]))

local days = {}
for at = FIRST_OWN_KEY, #KEYS, 2 do
  local names = call('ZRANGEBYLEX', KEYS[at + 1], days[1] and first or resume, last, 'LIMIT', 0, room)
  local tallies = names[1] and call('HMGET', KEYS[at], unpack(names)) or {}
  days[#days + 1] = {table.concat(names, '\n'), table.concat(tallies)}
  room = room - #names
  if room == 0 then break end
end
return days
