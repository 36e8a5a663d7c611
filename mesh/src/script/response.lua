-- Does to the response what the check's answer asks, and notes what a report cannot see by itself. Envoy's objects are
-- good only until the script next waits, so they are fetched again after each wait.

-- A body of unknown length, or longer than this, may take any time to arrive.
local SHORT_BODY = 65536
-- An error is held while its fallback is fetched, and Istio's edge profile lets a proxy hold no more than this.
local MAX_HELD_BODY = 32768
local MAX_KEPT_BODY = 262144
local KEPT_HEADERS = {
  "content-type", "content-encoding", "content-language", "content-disposition", "content-security-policy", "vary",
  "x-content-type-options", "access-control-allow-origin", "access-control-allow-credentials",
}

local function note(response, key, value)
  response:streamInfo():dynamicMetadata():set("weir", key, value)
end

local function post(response, path, headers, body, is_awaited)
  headers[":method"], headers[":authority"], headers[":path"] = "POST", "weir", "/weir.dev/" .. path
  local options = {asynchronous = not is_awaited, timeout_ms = is_awaited and 250 or 2000, trace_sampled = false}
  return response:httpCall(REPORTS, headers, body, options)
end

-- Puts a fallback in the place of the upstream's error, if Weir has one.
local function rescue(response, token)
  response:body(true)
  local fields, text = post(response, "rescue", {token = token}, nil, true)
  if not fields["x-weir-status"] then return end
  local headers, names = response:headers(), {}
  note(response, "status", headers:get(":status"))
  for name in pairs(headers) do names[#names + 1] = name end
  for _, name in ipairs(names) do
    if name:sub(1, 1) ~= ":" and not name:find("^x%-ratelimit%-") then headers:remove(name) end
  end
  for name, value in pairs(fields) do
    if name:sub(1, 1) ~= ":" and not name:find("^x%-envoy%-") then headers:replace(name, value) end
  end
  headers:replace(":status", fields["x-weir-status"])
  headers:remove("x-weir-status")
  headers:replace("content-length", tostring(response:body(true):setBytes(text or "")))
end

-- What to tell Weir of a reply that may be kept, or nothing.
local function keepable(headers, token)
  local control = (headers:get("cache-control") or ""):lower()
  local is_stream = (headers:get("content-type") or ""):find("^text/event%-stream")
  if headers:get("set-cookie") or control:find("no%-store") or is_stream then return end
  for name in (headers:get("vary") or ""):lower():gmatch("[^,%s]+") do
    if name == "*" or is_neutral(name) then return end
  end
  local fields = {token = token, public = control:find("public") and not control:find("private") and "true" or nil}
  for _, name in ipairs(KEPT_HEADERS) do fields["kept-" .. name] = headers:get(name) end
  return fields
end

-- Returns a function to show each piece of the body to.
local function token_counter(response)
  local most, events, tail = {}, 0, ""
  return function(piece)
    local text = tail .. piece
    for name, count in text:gmatch('"([%l_]+)_tokens"%s*:%s*(%d+)') do
      most[name] = math.max(most[name] or 0, math.min(tonumber(count), 1e12))
    end
    for _ in (tail:sub(-5) .. piece):gmatch("\ndata:") do events = events + 1 end
    tail = text:sub(-128)
    local cached = (most.cache_creation_input or 0) + (most.cache_read_input or 0)
    local input, output = math.max(most.prompt or 0, (most.input or 0) + cached), math.max(most.completion or 0, most.output or 0)
    note(response, "usage", string.format("%.0f %.0f %.0f %.0f", input, output, most.total or 0, events))
  end
end

local function read_body(response, count_tokens, kept)
  local pieces, size = {}, 0
  for chunk in response:bodyChunks() do
    size = size + chunk:length()
    kept = size <= MAX_KEPT_BODY and kept
    local piece = (kept or count_tokens) and chunk:getBytes(0, chunk:length())
    if kept then pieces[#pieces + 1] = piece end
    if count_tokens then count_tokens(piece) end
  end
  if kept then post(response, "keep", kept, table.concat(pieces)) end
  local trailers = response:trailers()
  local code = trailers and trailers:get("grpc-status")
  if code then note(response, "grpc-code", code) end
end

function envoy_on_response(response)
  local answer = response:streamInfo():dynamicMetadata():get("envoy.filters.http.ratelimit")
  local has_work = answer and (answer.tickets or answer.degraded or answer.bills or answer.keep)
  if not (has_work or answer and answer.rescue) then return end
  local headers = response:headers()
  local status = headers:get(":status")
  if not has_work and status < "500" then return end
  if answer.degraded then
    headers:replace("x-weir-degraded", answer.degraded)
    headers:replace("cache-control", "no-store")
  end
  if answer.made_up then
    headers:remove("x-envoy-ratelimited")
    return headers:replace(":status", answer.made_up)
  end
  if headers:get("x-weir-refusal") then return note(response, "refused", "true") end
  if answer.cost_headers then
    local costs = answer.cost_headers:gsub("%S+", function(name) return name .. "=" .. (headers:get(name) or "") end)
    note(response, "costs", response:base64Escape(costs))
  end
  local code = headers:get("grpc-status")
  if code then return note(response, "grpc-code", code) end
  local length = tonumber(headers:get("content-length") or "")
  -- The report comes only at the end, and until then a long stream would look like a call that hangs.
  if answer.watch and (length or math.huge) > SHORT_BODY then
    post(response, "begun", {tickets = answer.tickets, status = status})
  end
  if answer.rescue and status >= "500" and (length or 0) <= MAX_HELD_BODY then return rescue(response, answer.rescue) end

  local kept = answer.keep and status == "200" and (length or 0) <= MAX_KEPT_BODY and keepable(headers, answer.keep)
  local is_grpc = answer.tickets and (headers:get("content-type") or ""):find("^application/grpc")
  if status ~= "101" and (kept or is_grpc or answer.tokens) then
    read_body(response, answer.tokens and token_counter(response), kept)
  end
end
