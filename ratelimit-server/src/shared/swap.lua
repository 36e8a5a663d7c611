#!lua flags=allow-oom
-- Compare-and-set, for many records at once. A value starts with its version.
--
-- The arguments are the seconds that a record lasts, and for each key the version that the caller knows and a new value
-- or nothing. The reply is the time, and for each key false if the caller was right, and otherwise what is there.

local VERSION_BYTES = 16
local time = redis.call('TIME')
local found = {}
for index, key in ipairs(KEYS) do
  local known, new = ARGV[2 * index], ARGV[2 * index + 1]
  local is_known = redis.call('GETRANGE', key, 0, VERSION_BYTES - 1) == known
  found[index] = not is_known and (redis.call('GET', key) or '')
  if is_known and new ~= '' then redis.call('SET', key, new, 'EX', ARGV[1]) end
end
return {time[1], time[2], found}
