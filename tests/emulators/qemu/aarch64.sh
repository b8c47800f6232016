#!/usr/bin/env bash
# Usage: aarch64.sh TESTS
#
# Runs the cross-compiled tests, with their stored digests, on three emulated processors.
set -euo pipefail
export GTEST_BRIEF=1 OMP_WAIT_POLICY=passive

# on CPU SETS FILTER. Naming the sets makes it an error if one is not found, and using one that the
# processor lacks would be an illegal instruction. Child processes would leave the emulator.
tests=$1
on() { SLANTILE_TEST_ISAS=$2 qemu-aarch64 -cpu "$1" "$tests" --gtest_filter="$3-*Process*"; }
products='Digests.*:Dispatch.*:QuantMatmul.*'
on cortex-a53 portable,neon '*'
on neoverse-n1 neon_dotprod "$products"
on max,sve=off,pauth=off neon_i8mm "$products"
