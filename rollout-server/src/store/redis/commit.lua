-- Applies a transaction if the caller has seen every earlier one, or else says what it has missed.
--
-- KEYS: head, records, bodies, journal, turn
-- ARGV: the caller's number and nonce, the new nonce, the caller's id, whether it asks for the next
--       turn, the number of records written, then pairs of key and value: records, and then bodies.
--       An empty value deletes.
-- Answers {verdict, milliseconds, number, nonce, changed keys and values...}.
local head_key, records, bodies, journal, turn = unpack(KEYS)
local JOURNAL_LENGTH, TURN_MILLISECONDS = 4096, 1000

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local head = redis.call('HMGET', head_key, 'number', 'nonce')
local number, nonce = tonumber(head[1]) or 0, head[2] or ''
local seen, seen_nonce, caller = tonumber(ARGV[1]), ARGV[2], ARGV[4]

-- A long transaction would lose every race against a replica that makes short ones.
if ARGV[5] == '1' then
  redis.pcall('SET', turn, caller, 'NX', 'PX', TURN_MILLISECONDS)
end

if seen ~= number or seen_nonce ~= nonce then
  -- An entry starts with the nonce that it follows, so a history that a failover cut short shows.
  local next_entry = seen < number and redis.call('HGET', journal, seen + 1)
  if not next_entry or string.match(next_entry, '^[^\n]*') ~= seen_nonce then
    return {'reload', now, number, nonce, redis.call('HGETALL', records)}
  end
  local changes, listed = {}, {}
  for entry = seen + 1, number do
    for key in string.gmatch(redis.call('HGET', journal, entry), '\n([^\n]+)') do
      if not listed[key] then
        listed[key] = true
        changes[#changes + 1] = key
        changes[#changes + 1] = redis.call('HGET', records, key) or ''
      end
    end
  end
  return {'behind', now, number, nonce, changes}
end

if #ARGV == 6 then
  return {'current', now, number, nonce, {}}
end
local holder = redis.call('GET', turn)
if holder and holder ~= caller then
  return {'wait', now, number, nonce, {}}
end

local entry, last_record = {nonce}, 6 + 2 * tonumber(ARGV[6])
for at = 7, #ARGV, 2 do
  local hash = at < last_record and records or bodies
  if ARGV[at + 1] == '' then
    redis.call('HDEL', hash, ARGV[at])
  else
    redis.call('HSET', hash, ARGV[at], ARGV[at + 1])
  end
  if at < last_record then
    entry[#entry + 1] = ARGV[at]
  end
end
number = number + 1
redis.call('HSET', journal, number, table.concat(entry, '\n'))
redis.call('HDEL', journal, number - JOURNAL_LENGTH)
redis.call('HSET', head_key, 'number', number, 'nonce', ARGV[3])
if holder then
  redis.call('DEL', turn)
end
return {'current', now, number, ARGV[3], {}}
