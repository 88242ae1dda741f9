-- Adding to what is reserved and spent. `sign` is 1 or -1.

-- `held` is [periods, [[budget, high, low], ...]].
local function add_reserved(held, sign)
  local periods, amounts = held[1], held[2]
  for _, amount in ipairs(amounts) do
    local prefix, fields, changed, emptied = amount[1] .. ' ', {}, {}, {}
    for i = 1, 5 do fields[i] = prefix .. periods[i] end
    local stored = call('HMGET', RESERVED, unpack(fields))
    for i = 1, 5 do
      local high, low = money(stored[i])
      high, low = carry(high + sign * amount[2], low + sign * amount[3])
      if high == 0 and low == 0 then
        emptied[#emptied + 1] = fields[i]
      else
        changed[#changed + 1] = fields[i]
        changed[#changed + 1] = struct.pack(MONEY, high, low)
      end
    end
    if changed[1] then call('HSET', RESERVED, unpack(changed)) end
    if emptied[1] then call('HDEL', RESERVED, unpack(emptied)) end
  end
end

local function release(id)
  local stored = call('HGET', HOLDS, id)
  if stored then
    call('HDEL', HOLDS, id)
    call('ZREM', LEASES, id)
    add_reserved(cjson.decode(string.sub(stored, 1, string.find(stored, '\n', 1, true))), -1)
  end
  return stored
end

local ZERO = string.rep('\0', 13 * 8)

local function add_tally(packed, t, sign)
  local a, b, c, d, e, f, g, h, i, j, k, l, m = struct.unpack(TALLY, packed or ZERO)
  a, b = carry(a + sign * t[1], b + sign * t[2])
  c, d = carry(c + sign * t[3], d + sign * t[4])
  return struct.pack(TALLY, a, b, c, d, e + sign * t[5], f + sign * t[6], g + sign * t[7],
    h + sign * t[8], i + sign * t[9], j + sign * t[10], k + sign * t[11], l + sign * t[12],
    m + sign * t[13])
end

local function subtract_if_kept(key, field, tally)
  local stored = call('HGET', key, field)
  if stored then call('HSET', key, field, add_tally(stored, tally, -1)) end
end
