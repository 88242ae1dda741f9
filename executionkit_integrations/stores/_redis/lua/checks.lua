-- The checks of stores/_changes.py. Each returns whether it holds.
local checks, balances = {}, {}

-- This is Limit.is_kept, which must run here for a reservation to take one round trip.
function checks.limit(limit)
  local stored = balance(limit.budget, limit.period)
  balances[#balances + 1] = stored
  local total, reserved, override, credits = unpack(stored)
  local cap = limit.max_cost
  if not limit.is_ceiling then
    if override then cap = {plus(override, 0, 0)} end
    local is_blocked = override and cap[1] == 0 and cap[2] == 0
    if cap and credits and not is_blocked then cap = {plus(credits, cap[1], cap[2])} end
  end
  if not cap or not limit.need then return true end
  local high, low = plus(total, plus(reserved, unpack(limit.need)))
  return high < cap[1] or (high == cap[1] and low <= cap[2])
end

function checks.at_stage(check)
  if stage_of(check.id) ~= check.stage then return false end
  return not check.shares or #shares_left(call('HGET', LAPSED, check.id)) == check.shares
end

function checks.none_overdue()
  return call('ZCOUNT', LEASES, '-inf', now) == 0
end

function checks.lapsed_count(check)
  return call('HLEN', LAPSED) - call('HEXISTS', LAPSED, SEAL) == check.count
end

-- A budget's alert marks are one field among the period's totals, and expire with them.
local function marks_of(budget, period)
  return cjson.decode(call('HGET', key('totals:' .. period), budget .. ' claims') or '{}')
end

function checks.no_other_mark(mark)
  local token = marks_of(mark.budget, mark.period)[mark.name]
  return not token or token == mark.token
end

function checks.no_receipt(receipt)
  return not call('ZSCORE', RECEIPTS, receipt.entry)
end
