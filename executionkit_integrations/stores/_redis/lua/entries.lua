-- What Redis remembers of entries that are no longer open, in place of a journal.
--
-- Every id joins `ended`. An entry that may be revised also joins `estimates` if it has lapsed, or
-- else `provisional`. It is a member "! id revision" there, and each of its shares is a member
-- "budget day hour id data", which a reset can find and remove.
-- When one of these three keys is full, it replaces its "-earlier" key.
local ENDED, ENDED_EARLIER = key('ended'), key('ended-earlier')

local function make_room(target, counting_command)
  if call(counting_command, target) >= GENERATION then
    call('UNLINK', target .. '-earlier')
    call('RENAME', target, target .. '-earlier')
  end
end

local function has_ended(id)
  return call('SISMEMBER', ENDED, id) == 1 or call('SISMEMBER', ENDED_EARLIER, id) == 1
end

local function note_ended(id)
  make_room(ENDED, 'SCARD')
  call('SADD', ENDED, id)
end

-- What follows these words in the member that starts with them, if there is one.
local function text_after(sorted_set, words)
  local member = call('ZRANGEBYLEX', sorted_set, starting_with(words))[1]
  return member and string.sub(member, #words + 2)
end

local function share_name(entry, budget)
  return table.concat({budget, entry.day, entry.slot_hour, entry.id}, ' ')
end

-- The revision of an entry that may be revised, and the key that has it.
local function find_revisable(id)
  for _, revisable in ipairs(REVISABLE) do
    local revision = text_after(revisable, '! ' .. id)
    if revision then return tonumber(revision), revisable end
  end
end

local function keep_revisable(entry, budgets, tallies, rows)
  local revisable = key(entry.revision == LAPSED and 'estimates' or 'provisional')
  make_room(revisable, 'ZCARD')
  call('ZADD', revisable, 0, '! ' .. entry.id .. ' ' .. entry.revision)
  for i, budget in ipairs(budgets) do
    local share = {row = rows[i], tally = pack_tally(tallies[i]), periods = entry.periods}
    call('ZADD', revisable, 0, share_name(entry, budget) .. ' ' .. cmsgpack.pack(share))
  end
end

-- Takes the earlier revision off the counters. Returns the budgets in which it still counted.
local function take_off_revisable(entry, revisable)
  local counted = {}
  call('ZREMRANGEBYLEX', revisable, starting_with('! ' .. entry.id))
  for _, part in ipairs(entry.parts) do
    local name = share_name(entry, part.budget)
    local share = text_after(revisable, name)
    if share then
      call('ZREMRANGEBYLEX', revisable, starting_with(name))
      counted[part.budget] = take_off_share(entry, part.budget, cmsgpack.unpack(share))
    end
  end
  return counted
end
