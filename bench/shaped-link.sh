#!/usr/bin/env bash
# Runs a command on a slow link: the loopback of a network namespace made for it.
#
#   bench/shaped-link.sh 1gbit mpirun -n 2 slantile bench
#   bench/shaped-link.sh 1gbit torchrun --nproc-per-node=2 --no-python slantile bench
#
# The rate is tc's, and all directions share it; "none" leaves the link as fast as it is. The
# namespace has no name, and its processes die with this one, so it is gone however the run ends.
set -euo pipefail

if [[ $# -lt 2 || ! $1 =~ ^(none|[0-9]+(\.[0-9]+)?[kmg]bit)$ ]]; then
  echo "usage: $0 RATE COMMAND...   where RATE is like 300mbit or 1.5gbit, or none" >&2
  exit 2
fi

# Open MPI would otherwise take shared memory, and gloo the interface that the host's name has.
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo
export OMPI_MCA_oob_tcp_if_include=lo GLOO_SOCKET_IFNAME=lo PATH=$PATH:/usr/sbin:/sbin

namespaces=(--net --pid --mount-proc --kill-child)
if [[ $EUID != 0 ]]; then
  # Root in name only, which is enough to shape the new loopback.
  namespaces+=(--map-root-user)
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
fi

unshare "${namespaces[@]}" bash -euc '
  ip link set lo up
  [[ $0 == none ]] || tc qdisc add dev lo root tbf rate "$0" burst 512kb latency 50ms
  "$@"
  exit' "$@" &
# unshare ignores the gentler signals.
trap 'kill -KILL $! 2>/dev/null || true' EXIT
wait $!
