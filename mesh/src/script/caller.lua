-- Before the check, writes down all that could tell this caller from another, for the key of a stale reply. A header
-- that is not known to say nothing of the caller is taken to identify it.

local function flatten(value, parts, path)
  if type(value) ~= "table" then
    parts[#parts + 1] = string.format("%q=%q", path, tostring(value))
    return
  end
  for key, inner in pairs(value) do flatten(inner, parts, path .. "/" .. key) end
end

function envoy_on_request(request)
  local headers = request:headers()
  if headers:get(":method") ~= "GET" or headers:get("upgrade") then return end
  local parts, seen = {}, {}
  for name, value in pairs(headers) do
    if not is_neutral(name) then
      -- The order of one header's values may matter to the application.
      seen[name] = (seen[name] or 0) + 1
      flatten(value, parts, name .. "/" .. seen[name])
    end
  end
  -- These filters may have taken the credential out of the request.
  local metadata = request:streamInfo():dynamicMetadata()
  for _, filter in ipairs({"envoy.filters.http.jwt_authn", "envoy.filters.http.ext_authz"}) do
    local found = metadata:get(filter) or {}
    found.ext_authz_duration = nil
    flatten(found, parts, filter)
  end
  table.sort(parts)
  -- The caller may be a proxy, which names its own client only here.
  local address = (headers:get("x-forwarded-for") or "") .. "\n" .. (headers:get("x-envoy-external-address") or "")
  metadata:set("weir", "caller", request:base64Escape(table.concat(parts, "\n")) .. " " .. request:base64Escape(address))
end
