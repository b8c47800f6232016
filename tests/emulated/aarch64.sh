#!/usr/bin/env bash
# Usage: aarch64.sh AARCH64_TESTS NATIVE_TESTS
#
# Runs the cross-compiled tests on three emulated processors, and compares the digests of their
# results with those of the native build.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export GTEST_BRIEF=1 OMP_WAIT_POLICY=passive

SLANTILE_TEST_DIGESTS=$folder/native "$2" --gtest_filter='Digests.*'
[[ -s $folder/native ]]

# on CPU SETS FILTER. Naming the sets makes it an error if one is not found, and using one that the
# processor lacks would be an illegal instruction. Child processes would leave the emulator.
tests=$1
on() {
  SLANTILE_TEST_ISAS=$2 SLANTILE_TEST_DIGESTS=$folder/$1 \
    qemu-aarch64 -cpu "$1" "$tests" --gtest_filter="$3-*Process*"
  diff "$folder/native" "$folder/$1"
}
products='Digests.*:Dispatch.*:QuantMatmul.*'
on cortex-a53 portable,neon '*'
on neoverse-n1 neon_dotprod "$products"
on max,sve=off,pauth=off neon_i8mm "$products"
echo "AArch64 has the native build's bits in $(wc -l < "$folder/native") operators"
