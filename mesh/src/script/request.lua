-- After the check, does to the request what the answer asks.

-- The JSON text with each top-level "model" that is a string replaced.
local function with_model(text, model)
  local parts, copied, at, depth, is_next = {}, 1, 1, 0, false
  while true do
    local start, _, mark = text:find('([%[%]{}",])', at)
    if not start then break end
    at = start + 1
    if mark == '"' then
      repeat
        local found, _, inner = text:find('(["\\])', at)
        if not found then return text end
        at = found + (inner == '"' and 1 or 2)
      until inner == '"'
      if is_next then
        parts[#parts + 1], copied = text:sub(copied, start) .. model .. '"', at
      end
      is_next = not is_next and depth == 1 and text:sub(start, at - 1) == '"model"' and text:find('^%s*:%s*"', at)
    elseif mark ~= "," then
      depth = depth + ((mark == "{" or mark == "[") and 1 or -1)
    end
  end
  return table.concat(parts) .. text:sub(copied)
end

function envoy_on_request(request)
  local headers = request:headers()
  headers:remove("x-weir-degrade-level")
  local answer = request:streamInfo():dynamicMetadata():get("envoy.filters.http.ratelimit")
  if not answer then return end
  if answer.level then headers:add("x-weir-degrade-level", answer.level) end
  -- Counts cannot be read from a compressed answer.
  if answer.tokens then headers:remove("accept-encoding") end
  if answer.detour then request:clearRouteCache() end
  local body = answer.model and request:body()
  if body then
    local length = body:setBytes(with_model(body:getBytes(0, body:length()), answer.model))
    request:headers():replace("content-length", tostring(length))
  end
end
