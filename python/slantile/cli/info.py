"""`slantile info`."""

import argparse

import slantile as st
from slantile.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    info = st.info()
    if args.json:
        common.print_json(info)
        return 0
    common.print_fields(
        {
            "version": info["version"],
            "cpu": info["cpu"],
            "isa": f"{info['isa']} (available: {', '.join(info['isas'])})",
            "threads": info["threads"],
            "caches": common.format_caches(info),
            "cuda": "yes" if info["cuda"] else "no",
            "tuned plans": info["cache_dir"] or "not kept: set SLANTILE_CACHE_DIR",
        }
    )
    return 0
