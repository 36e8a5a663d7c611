-- Stores a response in one policy's cache, unless it is empty, and evicts the oldest until the cache fits its budget.
-- Returns whether it fits. Redis does nothing else meanwhile, so one call evicts a bounded number.

local replies, order = KEYS[1], KEYS[2]
local name, reply, seconds, max_bytes = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local ENTRY_BYTES, MAX_EVICTIONS = 250, 500

local function resize(by) return redis.call('HINCRBY', replies, 'bytes', by) end

if reply ~= '' then
  resize(#reply - redis.call('HSTRLEN', replies, name))
  redis.call('HSET', replies, name, reply)
  redis.call('ZADD', order, redis.call('TIME')[1], name)
  for _, key in ipairs(KEYS) do
    if redis.call('TTL', key) < tonumber(seconds) then redis.call('EXPIRE', key, seconds) end
  end
end
local size = tonumber(redis.call('HMGET', replies, 'bytes')[1]) or 0
for _ = 1, MAX_EVICTIONS do
  local count = redis.call('ZCARD', order)
  if count == 0 then
    redis.call('DEL', replies)
    return 1
  elseif size + count * ENTRY_BYTES <= max_bytes then
    return 1
  end
  local oldest = redis.call('ZRANGE', order, 0, 0)[1]
  size = resize(0 - redis.call('HSTRLEN', replies, oldest))
  redis.call('HDEL', replies, oldest)
  redis.call('ZREMRANGEBYRANK', order, 0, 0)
end
return 0
