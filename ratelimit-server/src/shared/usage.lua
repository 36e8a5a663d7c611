#!lua flags=allow-oom
-- Records sampled units of memory, and returns for each key how many of its units have not expired.
--
-- The first key is a namespace's, and the others are those of its policies. The arguments are triples: the index of the
-- policy's key, a unit's expiry in seconds since the epoch, and its id.

local now = tonumber(redis.call('TIME')[1])
local latest, counts = {}, {}
for at = 1, #ARGV, 3 do
  for _, index in ipairs({1, tonumber(ARGV[at])}) do
    redis.call('ZADD', KEYS[index], 'GT', ARGV[at + 1], ARGV[at + 2])
    latest[index] = math.max(latest[index] or now, tonumber(ARGV[at + 1]))
  end
end
for index, key in ipairs(KEYS) do
  redis.call('ZREMRANGEBYSCORE', key, '-inf', now)
  local seconds = (latest[index] or now) - now
  if redis.call('TTL', key) <= seconds then redis.call('EXPIRE', key, string.format('%d', seconds + 1)) end
  counts[index] = redis.call('ZCARD', key)
end
return counts
