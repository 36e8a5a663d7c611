#!lua flags=allow-oom
-- Signs a replica in for a while. Returns how many are signed in, and the secret of whichever came first.

local replicas, secret = KEYS[1], KEYS[2]
local name, own_secret, replica_seconds, secret_seconds = unpack(ARGV)

local now = redis.call('TIME')[1]
redis.call('ZREMRANGEBYSCORE', replicas, '-inf', '(' .. now)
redis.call('ZADD', replicas, string.format('%d', now + replica_seconds), name)
redis.call('EXPIRE', replicas, replica_seconds)
local agreed = redis.call('SET', secret, own_secret, 'NX', 'GET') or own_secret
redis.call('EXPIRE', secret, secret_seconds)
return {redis.call('ZCARD', replicas), agreed}
