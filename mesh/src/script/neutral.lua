-- Whether a request header says nothing of who the caller is, or of which answer it should get. Those with the client's
-- address count as neutral here, since a public reply is for any address.

local NEUTRAL = {}
for name in ([[user-agent referer cache-control pragma priority dnt te if-none-match if-modified-since
  x-request-id x-correlation-id traceparent tracestate b3 x-amzn-trace-id x-cloud-trace-context x-ot-span-context
  x-forwarded-for upgrade-insecure-requests]]):gmatch("%S+") do
  NEUTRAL[name] = true
end

local function is_neutral(name)
  if name:find("^x%-envoy%-original%-") then return false end
  return NEUTRAL[name] or name:find("^x%-envoy%-") or name:find("^x%-b3%-") or name:find("^x%-weir%-")
    or name:find("^sec%-fetch%-") or name:find("^sec%-ch%-")
end
