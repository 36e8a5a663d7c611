{{/* The server's arguments for Redis, and the sources of the files that they name. Takes the chart's root. */}}
{{- define "weir.redis" -}}
{{- $redis := .Values.redis }}
{{- $url := $redis.url }}
{{- $secret := $redis.secretName }}
{{- if include "weir.hasValkey" . }}
  {{- if or $url $redis.tls.secretName }}{{ fail "valkey.enabled takes the place of redis.url and redis.tls. Clear them, as with --set redis.url=." }}{{ end }}
  {{- if not $redis.passwordKey }}{{ fail "valkey.enabled needs redis.passwordKey." }}{{ end }}
  {{- $url = printf "redis://weir-valkey.%s.svc.%s" .Release.Namespace .Values.mesh.clusterDomain }}
  {{- $secret = include "weir.valkeySecret" . }}
{{- end }}
{{- if regexMatch "://.*:.*@" $url }}
  {{- fail "redis.url must not hold a password, which anyone who can read pods would see. Use redis.secretName." }}
{{- else if and $url (not (regexMatch "^(redis|valkey)s?([+](sentinel|cluster))?://." $url)) }}
  {{- fail "redis.url must start with redis://, redis+sentinel:// or redis+cluster://, or with rediss for TLS." }}
{{- else if and (not $url) (or $secret $redis.tls.secretName) }}
  {{- fail "redis.secretName and redis.tls need redis.url." }}
{{- else if and $redis.tls.secretName (not (regexMatch "^(redis|valkey)s" $url)) }}
  {{- fail "redis.tls needs a redis.url that starts with rediss." }}
{{- else if and $redis.tls.clientCertificate (not $redis.tls.secretName) }}
  {{- fail "redis.tls.clientCertificate needs redis.tls.secretName." }}
{{- else if and $redis.sentinelPasswordKey (not $secret) }}
  {{- fail "redis.sentinelPasswordKey needs redis.secretName." }}
{{- end }}
{{- $args := list }}
{{- $sources := list }}
{{- if $url }}
  {{- $args = list (print "--redis=" $url) (print "--redis-prefix=" $redis.prefix) (print "--redis-timeout=" $redis.timeout) }}
  {{- $args = append $args (print "--replicas=" (include "weir.serverReplicas" .)) }}
  {{- if include "weir.hasValkey" . }}{{ $args = append $args (printf "--redis-password-secret=%s/%s" $secret $redis.passwordKey) }}{{ end }}
  {{- with $redis.sentinelUser }}{{ $args = append $args (print "--redis-sentinel-user=" .) }}{{ end }}
{{- end }}
{{- $identity := ternary $redis.tls.secretName "" $redis.tls.clientCertificate }}
{{- range $flag, $from := dict
  "password-file" (list $secret $redis.passwordKey)
  "sentinel-password-file" (list $secret $redis.sentinelPasswordKey)
  "ca" (list $redis.tls.secretName "ca.crt")
  "cert" (list $identity "tls.crt")
  "key" (list $identity "tls.key") }}
  {{- if and (first $from) (last $from) }}
    {{- $args = append $args (printf "--redis-%s=/redis/%s" $flag $flag) }}
    {{- $item := dict "key" (last $from) "path" $flag }}
    {{- $sources = append $sources (dict "secret" (dict "name" (first $from) "items" (list $item))) }}
  {{- end }}
{{- end }}
{{- toYaml (dict "args" $args "sources" $sources) }}
{{- end }}
