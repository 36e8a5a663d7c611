#!/usr/bin/env bash
# The first process of the node that run.sh creates. It starts Kubernetes, and then runs its arguments.
set -euo pipefail
if [[ $$ != 1 ]]; then
  echo "$0 must be process 1 of a new PID namespace; use run.sh" >&2
  exit 1
fi
source_directory=$(dirname "$0")
debian=$TOOLS/node/debian
export PATH=/run/bin:$debian/usr/bin:$debian/usr/sbin:$TOOLS/conda/bin:/usr/sbin:/usr/bin:/sbin:/bin
export HOME=/run/node TMPDIR=/run/node/tmp KUBECONFIG=$source_directory/kubeconfig.yaml
address=10.244.0.1

# wait_until COMMAND...
wait_until() {
  local deadline=$((SECONDS + 120))
  until "$@" &>/dev/null; do
    if ((SECONDS > deadline)); then
      echo "'$*' did not succeed within 120 s; see .tools/node/logs" >&2
      return 1
    fi
    sleep 0.3
  done
}

# start_daemon PROGRAM ARGUMENT...
start_daemon() {
  (cd /run/node && exec "$@") &>"/run/node/logs/$1" &
}

# Afterwards only /run, /var/lib, /var/log and the network's sysctls are writable, and all are private to the node.
# Without `bind`, a remount would change the host's file system too.
isolate_file_system() {
  mount -t tmpfs tmpfs /run
  mkdir /run/{bin,node,sysctl}
  mount --bind "$STATE" /run/node
  mount --bind "$STATE/lib" /var/lib
  mount --bind "$STATE/logs" /var/log
  mount -t sysfs sysfs /sys
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  for path in / /sys /proc/sys; do
    mount -o remount,bind,ro "$path"
  done
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  for controller in $CONTROLLERS; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "${controller/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$controller"
  done
  mount --make-rshared /
  if [[ -w /etc || -w /proc/sys/kernel/panic ]]; then
    echo "the host's /etc or /proc/sys is still writable" >&2
    exit 1
  fi
  # The kubelet exits unless it can write these, which apply to the whole host. It gets plain files in their place.
  for name in kernel/{panic,panic_on_oops,keys/root_maxbytes,keys/root_maxkeys} vm/{overcommit_memory,panic_on_oom}; do
    cat "/proc/sys/$name" >"/run/sysctl/${name##*/}"
    mount --bind "/run/sysctl/${name##*/}" "/proc/sys/$name"
  done
}

configure_network() {
  hostname node
  ip link set lo up
  # A bridge without an address of its own would change it whenever a pod starts or stops.
  ip link add cni0 address 02:00:00:00:00:01 up type bridge
  ip address add "$address/24" dev cni0
  ip route add 10.96.0.0/16 dev cni0
  sysctl --quiet --write net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
  ln -s "$debian/usr/lib/cni" /run/cni-plugins
  install -D -t /run/cni-config "$source_directory/pods.conflist"
  printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$debian/usr/lib/x86_64-linux-gnu" "$debian/usr/sbin/nft" >/run/bin/nft
  chmod +x /run/bin/nft
}

# create_certificate NAME SUBJECT OPTION...
create_certificate() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 1 \
    -keyout "/run/node/$1.key" -out "/run/node/$1.crt" -subj "${@:2}" 2>/dev/null
}

start_kubernetes() {
  local signed=(-CA /run/node/ca.crt -CAkey /run/node/ca.key -addext basicConstraints=CA:FALSE)
  create_certificate ca /CN=ca
  create_certificate admin /O=system:masters/CN=admin "${signed[@]}"
  create_certificate api /CN=api "${signed[@]}" -addext "subjectAltName=IP:$address,IP:10.96.0.1"

  start_daemon containerd --config "$source_directory/containerd.toml"
  start_daemon etcd --unsafe-no-fsync
  start_daemon kube-apiserver --advertise-address="$address" --service-cluster-ip-range=10.96.0.0/16 \
    --etcd-servers=http://127.0.0.1:2379 --authorization-mode=RBAC --client-ca-file=ca.crt \
    --tls-cert-file=api.crt --tls-private-key-file=api.key \
    --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key --kubelet-preferred-address-types=InternalIP \
    --service-account-issuer=https://kubernetes.default.svc \
    --service-account-key-file=api.crt --service-account-signing-key-file=api.key
  wait_until ctr version
  for image in "$TOOLS"/node/images/*.tar; do
    ctr --namespace k8s.io images import "$image" >/dev/null
  done
  wait_until kubectl get --raw /readyz

  local common=(--kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0)
  start_daemon kube-controller-manager "${common[@]}" --root-ca-file=ca.crt --flex-volume-plugin-dir=tmp
  start_daemon kube-scheduler "${common[@]}"
  # Without CAP_SYS_RESOURCE, neither the limit on open files nor the OOM score can be improved.
  start_daemon kubelet --kubeconfig="$KUBECONFIG" --config="$source_directory/kubelet.yaml" --node-ip="$address" \
    --max-open-files="$(ulimit -Hn)"
  # The conntrack table belongs to the host, so kube-proxy must not tune it.
  start_daemon kube-proxy --kubeconfig="$KUBECONFIG" --proxy-mode=nftables --cluster-cidr=10.244.0.0/24 --oom-score-adj=0 \
    --conntrack-max-per-core=0 --conntrack-tcp-timeout-close-wait=0 --conntrack-tcp-timeout-established=0
  kubectl apply --filename="$source_directory/dns.yaml" >/dev/null
  wait_until kubectl wait --namespace=kube-system --for=condition=Available --timeout=5s deployment/coredns
}

isolate_file_system
configure_network
start_kubernetes
echo "The node is ready after $SECONDS s."
# Without exec, bash stays process 1 and reaps the container shims.
"$@" &
wait $!
