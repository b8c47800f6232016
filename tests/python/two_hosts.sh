#!/usr/bin/env bash
# Runs a command on the host "one" (10.0.0.1), where `$ON_TWO COMMAND` runs one on "two" (10.0.0.2).
# Both are namespaces with no link but the one between them, so no packet can leave. They have no
# names, and their processes die with this one. The last line printed is the bytes that "two" sent.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin

if [[ ${1-} != --inside ]]; then
  exec unshare --map-root-user --net --uts --pid --fork --mount-proc --kill-child "$0" --inside "$@"
fi
shift

printf '127.0.0.1 localhost\n10.0.0.1 one\n10.0.0.2 two\n' >"$TMPDIR/hosts"
echo 'hosts: files' >"$TMPDIR/nsswitch.conf"
mount --bind "$TMPDIR/hosts" /etc/hosts
mount --bind "$TMPDIR/nsswitch.conf" /etc/nsswitch.conf

mkfifo "$TMPDIR/ready"
unshare --net --uts sh -c 'echo >"$TMPDIR/ready"; exec sleep infinity' &
two=$!
read -r <"$TMPDIR/ready"
export ON_TWO="nsenter --target $two --net --uts"
ip link add name wire type veth peer name wire netns "$two"
up='hostname $0; ip address add $1/24 dev wire; ip link set wire up; ip link set lo up'
sh -ec "$up" one 10.0.0.1
$ON_TWO sh -ec "$up" two 10.0.0.2

# Open MPI calls this in place of ssh.
printf '#!/bin/sh\nshift\nexec %s sh -c "$*"\n' "$ON_TWO" >"$TMPDIR/remote"
chmod +x "$TMPDIR/remote"
export OMPI_MCA_plm_rsh_agent=$TMPDIR/remote OMPI_MCA_btl=self,tcp GLOO_SOCKET_IFNAME=wire
export OMPI_MCA_btl_tcp_if_include=wire OMPI_MCA_oob_tcp_if_include=wire

"$@"
awk '$1 == "wire:" { print $2 }' /proc/net/dev
