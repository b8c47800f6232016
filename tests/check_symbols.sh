#!/usr/bin/env bash
# Usage: check_symbols.sh BUILD_FOLDER
#
# An object compiled for one instruction set may export its kernel table and nothing else. Were it
# to export an inline function, the linker could pick that copy for callers on any CPU. Nor may it
# have code that runs at start-up.
set -euo pipefail

mapfile -t objects < <(find "$1/src" -path '*/cpu/simd/*' -name '*.o')
if [[ ${#objects[@]} == 0 ]]; then
  echo "no instruction set's object under $1/src" >&2
  exit 1
fi
for object in "${objects[@]}"; do
  exported=$(nm --demangle --extern-only --defined-only "$object" | cut -d' ' -f2-)
  if [[ ! $exported =~ ^[DR]\ slantile::cpu::k[A-Za-z0-9]+Kernels$ ]]; then
    printf '%s must export one table, but exports:\n%s\n' "$object" "$exported" >&2
    exit 1
  fi
  if [[ $(objdump --section-headers "$object") == *.init_array* ]]; then
    echo "$object runs code at start-up" >&2
    exit 1
  fi
done
echo "${#objects[@]} instruction sets export only their tables"
