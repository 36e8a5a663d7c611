-- The atomic step, for a batch of checks. It is the twin of `weir_engine::step`, whose comments give the reasons.
--
-- It only decides and writes. The caller is sent the counters as they were, and works out the rest by running the
-- same checks over them. `operation.rs` describes the argument, and `reply.rs` the reply and the stored values.

local call, pack, unpack_from, floor, min, max = redis.call, struct.pack, struct.unpack, math.floor, math.min, math.max
local KEYS = KEYS

local time = call('TIME')
local now = time[1] * 1e6 + time[2]
local not_after, is_full, operations, work = cmsgpack.unpack(ARGV[1])
if now > not_after then return cmsgpack.pack(now) end

local HORIZON, MAX_AMOUNT, DAY = 9e15, 4294967295, 864e8
local HEAD, HEAD_BYTES, ENTRY, ENTRY_BYTES = '<ddd', 24, '<dd', 16
local TOKENS, FIXED, SLIDING, LEAKY, SLOTS = 1, 2, 3, 4, 5
local TAKE, LOOK, SETTLE, REFUND = 1, 2, 3, 4
local ENFORCED = 0

-- Lua's stack takes only so many arguments.
local values = #KEYS > 0 and call('MGET', unpack(KEYS, 1, min(#KEYS, 4000))) or {}
for key = 4001, #KEYS do values[key] = call('MGET', KEYS[key])[1] end
local found = cmsgpack.pack(values)

local originals, slot_summaries, wait = {}, {}, 0

local function write(key, value)
  if originals[key] == nil then originals[key] = values[key] end
  values[key] = value
end

-- Keys expire on whole seconds, so that most writes can leave the expiry alone. As text: Redis may print a large number
-- with an exponent.
local expiries = {}
local function expiry(ends)
  local second = math.ceil(ends / 1e6)
  expiries[second] = expiries[second] or string.format('%d000', second)
  return expiries[second]
end

-- (a * b - less) / d rounded up, and what the rounding added to the dividend. With d and less under 2^32, both are
-- exact whenever the quotient is within the horizon.
local function divide(a, b, less, d)
  local small_a, small_b = a % d, b % d
  local high = small_a * floor(small_b / 65536)
  local low = high % d * 65536 + small_a * (small_b % 65536) - less
  return floor(a / d) * b + small_a * floor(b / d) + floor(high / d) * 65536 + math.ceil(low / d), -low % d
end

-- Each kind of limit makes two functions of a key. The first tests: it returns nil if there is no room, false if there
-- is nothing to spend, and otherwise what to store. The second refunds.

local function bucket(kind, units, room, count, period, spent_until, paces)
  local cost, cost_rounding = divide(units, period, 0, count)
  local most, most_rounding = kind == LEAKY and room or math.huge, 0
  if kind == TOKENS and room < HORIZON then most, most_rounding = divide(room, period, 0, count) end

  local function age(key)
    if not values[key] then return 0, count, 0 end
    local ends, rate, rounding = unpack_from(HEAD, values[key])
    if ends <= now then
      write(key, false)
      return 0, count, 0
    elseif rate < count then
      local left, new_rounding = divide(ends - now, rate, rounding, count)
      write(key, pack(HEAD, now + left, count, new_rounding))
      return left, count, new_rounding
    end
    return ends - now, rate, rounding
  end

  return function(key)
    local left, rate, rounding = age(key)
    if kind == LEAKY then
      if units == 0 then return false elseif left > most then return nil end
      if paces then wait = max(wait, left) end
      if rate > count then rounding = 0 end
    elseif rate > count then
      left, rounding = divide(left, rate, rounding, count)
    end
    left, rounding = left + cost, rounding + cost_rounding
    if rounding >= count then left, rounding = left - 1, rounding - count end
    if kind == TOKENS and (left > most or left == most and rounding < most_rounding) then return nil end
    if now + left >= HORIZON then left, rounding = HORIZON - now, 0 end
    return units > 0 and pack(HEAD, now + left, count, rounding)
  end, function(key)
    local left, rate, rounding = age(key)
    if kind == LEAKY and now + left > spent_until then return end
    local back, back_rounding = divide(units, period, 0, rate)
    if back > spent_until - now then back, back_rounding = max(spent_until - now, 0), 0 end
    left, rounding = left - back, rounding - back_rounding
    if rounding < 0 then left, rounding = left + 1, rounding + rate end
    write(key, left > 0 and pack(HEAD, now + left, rate, rounding))
  end
end

-- A negative period is a number of calendar months.
local function window_end(period)
  if period > 0 then return now + period - (now + (period % (7 * DAY) == 0 and 3 * DAY or 0)) % period end
  local month = floor(now / (30.436875 * DAY)) - 1
  for next = month - month % -period, math.huge, -period do
    -- In years that start in March, the leap day comes last.
    local year, since_march = 1970 + floor((next - 2) / 12), (next - 2) % 12
    local leap_days = floor(year / 4) - floor(year / 100) + floor(year / 400)
    local first = (year * 365 + leap_days + floor((153 * since_march + 2) / 5) - 719468) * DAY
    if first > now then return first end
  end
end

local function ledger(kind, units, room, slice, period, spent_until)
  local added, due = min(units, MAX_AMOUNT), kind == FIXED and window_end(period) or now + period
  local slice_start = due - due % slice

  -- The newest entry's end and amount, the sum of the older ones, and those as they are stored.
  local function age(key)
    local value = values[key]
    if not value then return 0, 0, 0, '' end
    local ends, amount, older = unpack_from(HEAD, value)
    if ends <= now then
      write(key, false)
      return 0, 0, 0, ''
    elseif older == 0 then
      return ends, amount, 0, ''
    end
    local at, was = HEAD_BYTES + 1, older
    while older > 0 do
      local entry_ends, entry_amount = unpack_from(ENTRY, value, at)
      if entry_ends > now then break end
      at, older = at + ENTRY_BYTES, older - entry_amount
    end
    local rest = string.sub(value, at)
    if older < was then write(key, pack(HEAD, ends, amount, older) .. rest) end
    return ends, amount, older, rest
  end

  return function(key)
    local ends, amount, older, rest = age(key)
    if amount + older + units > room then return nil elseif units == 0 then return false end
    if amount > 0 and ends < slice_start then
      older, rest, amount = older + amount, rest .. pack(ENTRY, ends, amount), 0
    end
    amount = amount + added
    local head = pack(HEAD, ends > due and ends or due, amount < MAX_AMOUNT and amount or MAX_AMOUNT, older)
    return older == 0 and head or head .. rest
  end, function(key)
    local ends, amount, _, rest = age(key)
    local entries, owed = rest .. pack(ENTRY, ends, amount), added
    local newest_ends, newest_amount, older, kept = nil, nil, 0, ''
    for at = #entries - ENTRY_BYTES + 1, 1, -ENTRY_BYTES do
      ends, amount = unpack_from(ENTRY, entries, at)
      if floor(ends / slice) <= floor(spent_until / slice) then amount, owed = amount - owed, max(owed - amount, 0) end
      if amount > 0 and newest_ends then
        older, kept = older + amount, pack(ENTRY, ends, amount) .. kept
      elseif amount > 0 then
        newest_ends, newest_amount = ends, amount
      end
    end
    write(key, newest_ends ~= nil and pack(HEAD, newest_ends, newest_amount, older) .. kept)
  end
end

-- Slots are a sorted set, so that a request costs the same however many are in flight. All scores are 0, and members
-- sort by their end and tag. An empty member comes first and always stays: while a Cluster moves a key's slot, a script
-- that has emptied the key may not touch it again. A third function stores.
local function slots(_, units, room, capacity, timeout, spent_until, _, tag)
  local function age(key)
    call('ZREMRANGEBYLEX', KEYS[key], '(', pack('>c1d', '(', now + 1))
    return KEYS[key]
  end

  local function summarise(name)
    local total = max(call('ZCARD', name) - 1, 0)
    local last = total > 0 and unpack_from('>d', call('ZRANGE', name, '-1', '-1')[1]) or 0
    local first = max(total - capacity - 1, 0)
    local summary = {total, last, first}
    if total + units > capacity then
      local from, to = string.format('%d', first + 1), string.format('%d', total + units - capacity)
      for index, member in ipairs(call('ZRANGE', name, from, to)) do summary[3 + index] = unpack_from('>d', member) end
    end
    slot_summaries[#slot_summaries + 1] = summary
    return total, last
  end

  return function(key)
    local total, last = summarise(age(key))
    if total + units <= room then return units > 0 and last end
  end, function(key)
    local name, own = age(key), pack('>c1dI4', '[', spent_until, tag)
    if spent_until < HORIZON then return call('ZREMRANGEBYLEX', name, own, own .. '\255\255') end
    call('ZREMRANGEBYRANK', name, '1', '1')
    summarise(name)
  end, function(key, last)
    local ends = now + wait + timeout
    for twin = 1, units do call('ZADD', KEYS[key], '0', '', '0', pack('>dI4I2', ends, tag, twin)) end
    if math.ceil(ends / 1e6) > math.ceil(last / 1e6) then call('PEXPIREAT', KEYS[key], expiry(ends)) end
  end
end

local KINDS = {[TOKENS] = bucket, [FIXED] = ledger, [SLIDING] = ledger, [LEAKY] = bucket, [SLOTS] = slots}
local tests, stores, rules = {[0] = function() return false end}, {}, {}
local is_any_over_budget = false
for index, operation in ipairs(operations) do
  local kind, action, rule, units, room, size, period, spent_until, tag, over_budget = unpack(operation)
  is_any_over_budget = is_any_over_budget or over_budget == 1
  local paces = action == TAKE and rule == ENFORCED
  local test, refund, store = KINDS[kind](kind, units, room, size, period, spent_until, paces, tag)
  stores[index], rules[index] = store or write, rule
  tests[index] = action == TAKE and test or function(key)
    if action == LOOK then
      test(key)
      return nil
    elseif action == SETTLE then
      write(key, test(key))
    else
      refund(key)
    end
    return false
  end
end

-- A store that is out of memory, and a namespace that is over its budget, still count the keys that they have.
if is_full or is_any_over_budget then
  for at = 1, #work, 2 do
    local operation = operations[work[at + 1]]
    local may_create = not is_full and operation[10] == 0
    if not may_create and not values[math.abs(work[at])] and operation[2] ~= REFUND then work[at + 1] = 0 end
  end
end

local results, refused_in, unspent, first = {}, {}, {}, 1
for last = 1, #work, 2 do
  local key, operation = work[last], work[last + 1]
  local ends_check = key < 0
  if ends_check then
    key = -key
    work[last] = key
  end
  local result = tests[operation](key)
  if result == nil then refused_in[rules[operation]] = first end
  results[last - first + 1] = result

  if ends_check then
    local admitted = refused_in[ENFORCED] ~= first
    for at = first, last, 2 do
      result, operation = results[at - first + 1], work[at + 1]
      if result and admitted and refused_in[rules[operation]] ~= first then
        stores[operation](work[at], result)
      elseif result ~= false then
        unspent[#unspent + 1] = (at - 1) / 2
      end
    end
    first, wait = last + 2, 0
  end
end

for key, original in pairs(originals) do
  local value = values[key]
  if value then
    local ends = unpack_from('<d', value)
    local was = original and #original == #value and unpack_from('<d', original)
    if was == ends or was and expiry(was) == expiry(ends) then
      -- Half the cost of SET.
      call('SETRANGE', KEYS[key], '0', value)
    else
      call('SET', KEYS[key], value, 'PXAT', expiry(ends))
    end
  elseif original then
    call('DEL', KEYS[key])
  end
end

return cmsgpack.pack(now, unspent, slot_summaries) .. found
