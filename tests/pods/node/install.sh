#!/usr/bin/env bash
# Unpacks the container runtime into .tools/node/debian. Installing the packages would start services.
set -euo pipefail
cd "$(dirname "$0")/../../.."
directory=$PWD/.tools/node

rm -rf "$directory/debian" "$directory/packages"
mkdir -p "$directory/debian" "$directory/packages/partial"
apt-get install -y -qq --download-only --reinstall --no-install-recommends -o "Dir::Cache::archives=$directory/packages" \
  busybox-static containerd containernetworking-plugins nftables runc
for package in "$directory"/packages/*.deb; do
  dpkg --extract "$package" "$directory/debian"
done
rm -r "$directory/packages"
