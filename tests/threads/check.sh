#!/usr/bin/env bash
# Usage: check.sh PROGRAM, for many_callers built by clang with -fsanitize=thread.
#
# LLVM's OpenMP loads Archer, which tells the sanitizer where workers start and join. libomp.supp hides
# only libomp's own calls of libc, which it synchronises in ways that the sanitizer cannot see.
set -euo pipefail

export ARCHER_OPTIONS=verbose=1
export TSAN_OPTIONS="halt_on_error=1 suppressions='$(dirname "$0")/libomp.supp'"
expect() {
  [[ $1 == *"$2"* ]] && return
  printf '%s\nExpected "%s" in the above\n' "$1" "$2" >&2
  exit 1
}

expect "$("$1" --race 2>&1 || true)" "ThreadSanitizer: data race"
report=$("$1" 2>&1 && echo "Exit status 0" || true)
expect "$report" "Exit status 0"
expect "$report" "Archer detected OpenMP application with TSan"
expect "$report" "have the bits of one"
echo "ThreadSanitizer reports a planted race, and none among many callers"
