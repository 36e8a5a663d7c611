#!/usr/bin/env bash
# Writes the node's images to .tools/node/images, with no registry. Like the Dockerfile's, Weir's has no shell.
#   build-images.sh WEIR RELEASED_WEIR
set -euo pipefail
weir=$(realpath "$1") released_weir=$(realpath "$2")
cd "$(dirname "$0")/../../../.tools"
output_directory=$PWD/node/images
work_directory=$(mktemp -d -p "$PWD/node")
trap 'rm -r "$work_directory"' EXIT
root=$work_directory/root

# add_program SOURCE NAME
add_program() {
  install -D "$1" "$root/usr/local/bin/$2"
}

add_libraries() {
  install -D -t "$root/lib/x86_64-linux-gnu" /lib/x86_64-linux-gnu/lib{c.so.6,dl.so.2,gcc_s.so.1,m.so.6,pthread.so.0,rt.so.1}
  install -D -t "$root/lib64" /lib64/ld-linux-x86-64.so.2
  install -D -t "$root/etc/ssl/certs" /etc/ssl/certs/ca-certificates.crt
}

# write_image ENTRYPOINT TAG...: moves $root into an archive in the format of `docker save`.
write_image() {
  local entrypoint=$1 tags digest
  shift
  tags=$(printf '"%s",' "$@")
  tar -cf "$work_directory/layer.tar" -C "$root" .
  digest=$(sha256sum "$work_directory/layer.tar")
  cat >"$work_directory/config.json" <<END
{"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": ["sha256:${digest%% *}"]},
 "config": {"User": "65532:65532", "Env": ["PATH=/usr/local/bin"], "Entrypoint": [$entrypoint]}}
END
  echo "[{\"RepoTags\": [${tags%,}], \"Config\": \"config.json\", \"Layers\": [\"layer.tar\"]}]" >"$work_directory/manifest.json"
  tar -cf "$output_directory/${1//[\/:]/-}.tar" -C "$work_directory" config.json layer.tar manifest.json
  rm -r "$root"
}

# write_weir_image PROGRAM TAG...
write_weir_image() {
  add_libraries
  add_program "$1" weir
  strip "$root/usr/local/bin/weir"
  write_image '"weir"' "${@:2}"
}

rm -rf "$output_directory"
mkdir -p "$output_directory"

add_program node/debian/bin/busybox sleep
write_image '"sleep", "2147483647"' pause:test

add_program bin/coredns coredns
write_image '"coredns"' coredns:test

add_libraries
add_program bin/envoy envoy
write_image '"envoy"' envoy:test

add_libraries
add_program bin/valkey-server valkey-server
add_program bin/valkey-cli valkey-cli
install -D -t "$root/usr/local/lib" conda/lib/lib{crypto,ssl}.so.3
write_image '"valkey-server"' "$(sed -n 's/^  image: \(valkey.*\)/\1/p' ../charts/weir/values.yaml)"

write_weir_image "$weir" "weir:$(sed -n 's/^appVersion: //p' ../charts/weir/Chart.yaml)" weir:next
write_weir_image "$released_weir" weir:released
