#!/usr/bin/env python3
"""Reads the x86-64 machine code of an optimised build for faults that the emulator cannot show."""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
STACK = r"(-?0x[0-9a-f]+)?\(%r[sb]p\)"
# An instruction, as "bytes<tab>text", and the files in simd/x86/ that may have it.
CONFINED = {
    "AVX": (r"\t(v[a-z]|\{vex\})", "avx|amx"),
    "AVX-512": (r"^62 ", "avx512|amx"),
    "VNNI": (r"vpdpbusd", "avx_vnni|avx512_vnni|amx"),
    "BF16": (r"vdpbf16ps|vcvtne", "avx512_bf16|amx"),
    "AMX": (r"%tmm|tilecfg|tilerelease", "amx"),
}


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def functions_of(path):
    listing = run("objdump", "--disassemble", "--demangle", "--insn-width=16", path)
    found = re.findall(r"^[0-9a-f]+ <(.+)>:\n((?:.+\n)+)", listing, re.MULTILINE)
    return [(name, re.sub(r"(?m)^.*?:\t| *<.*", "", body)) for name, body in found]


def stray_instructions(objects):
    for kind, (pattern, homes) in CONFINED.items():
        search = re.compile(pattern, re.MULTILINE).search
        users = [path for path, code in objects.items() if any(search(body) for _, body in code)]
        if not users:
            yield f"no object has {kind} instructions"
        for path in users:
            if not re.search(f"/cpu/simd/x86/({homes})", str(path)):
                yield f"{path} has {kind} instructions"


def tile_faults(objects):
    for code in objects.values():
        for name, body in code:
            # The zeros, the palette, the widths and the heights.
            if "ldtilecfg" in body and len(re.findall(f"(?m),{STACK}$", body)) < 4:
                yield f"{name} does not fill its configuration"
            if "%tmm" in body and "tilerelease" not in body:
                yield f"{name} does not release the tiles"


def lost_accesses(command, folder, header):
    """The functions of traps.cpp that lose their access, with this text for amx.hpp."""
    (folder / "cpu/simd/x86").mkdir(parents=True, exist_ok=True)
    (folder / "cpu/simd/x86/amx.hpp").write_text(header)
    compiler, *flags = shlex.split(command["command"])
    flags = flags[: flags.index("-o")]
    built = folder / "traps.o"
    # A stack protector would add accesses of its own.
    flags += ["-fno-stack-protector", "-c", HERE / "traps.cpp", "-o", built]
    run(compiler, f"-I{folder}", *flags, cwd=command["directory"])
    lost = []
    for name, body in functions_of(built):
        before, after = body.split(name.split("_")[-1])
        stored = re.search(f"%dil,{STACK}", before)
        if not (stored if name.startswith("store") else re.search(f"mov\\w* +{STACK},", after)):
            lost.append(name)
    return lost


def trap_faults(build):
    commands = json.loads((build / "compile_commands.json").read_text())
    command = next(each for each in commands if each["file"].endswith("/x86/amx.cpp"))
    header = Path(command["file"]).with_suffix(".hpp").read_text()
    with tempfile.TemporaryDirectory() as folder:
        for name in lost_accesses(command, Path(folder), header):
            yield f"the compiler removed the {name.replace('_', ' ')}"
        if not lost_accesses(command, Path(folder), header.replace(': "memory"', "")):
            yield "nothing is lost without the memory clobbers, so this check shows nothing"


def main():
    build = Path(sys.argv[1]).resolve()
    objects = {path: functions_of(path) for path in build.glob("src/**/slantile.dir/**/*.cpp.o")}
    faults = [*stray_instructions(objects), *tile_faults(objects), *trap_faults(build)]
    print(*faults or [f"{len(objects)} objects keep to their instruction sets"], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
