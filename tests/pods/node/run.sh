#!/usr/bin/env bash
# Runs a command on a one-node Kubernetes cluster that has its own namespaces and no route out, then removes the node.
# It needs root and cgroup v1. The logs of the last run stay in .tools/node/logs.
#   run.sh COMMAND...
set -euo pipefail
source_directory=$(realpath "$(dirname "$0")")
tools_directory=$(realpath "$source_directory/../../../.tools")

if [[ $EUID != 0 || ! -d /sys/fs/cgroup/memory ]]; then
  echo "$0 needs root, and cgroup v1 at /sys/fs/cgroup/memory" >&2
  exit 1
fi

state_directory=$(mktemp -d -p "$tools_directory/node")
cgroups=()

# The kernel has ended every process and removed every mount and link by now. It removes no cgroup.
remove_node() {
  for cgroup in "${cgroups[@]}"; do
    for _ in {1..50}; do
      find "$cgroup" -depth -type d -delete 2>/dev/null && break
      sleep 0.2
    done
  done
  rm -rf "$tools_directory/node/logs"
  mv "$state_directory/logs" "$tools_directory/node/logs"
  rm -rf --one-file-system "$state_directory"
}
trap remove_node EXIT
mkdir "$state_directory"/{lib,logs,tmp,volumes}

# The node's cgroups are children of the caller's, whose limits therefore apply to it.
controllers=(blkio cpu cpuacct cpuset devices freezer memory pids systemd)
for controller in "${controllers[@]}"; do
  parent=/sys/fs/cgroup/$controller$(sed -En "s/^[0-9]+:(name=)?$controller://p" /proc/self/cgroup)
  mkdir "$parent/weir-node-$$"
  cgroups+=("$parent/weir-node-$$")
  if [[ $controller == cpuset ]]; then
    cp "$parent"/cpuset.{cpus,mems} "$parent/weir-node-$$"
  fi
done

(
  for cgroup in "${cgroups[@]}"; do
    echo "$BASHPID" >"$cgroup/cgroup.procs"
  done
  exec env -i TOOLS="$tools_directory" STATE="$state_directory" CONTROLLERS="${controllers[*]}" PATH="$PATH" \
    unshare --cgroup --ipc --mount --net --pid --uts --fork --kill-child --mount-proc --propagation private \
    "$source_directory/init.sh" "$@"
)
