"""`slantile plan --op flat_quant`."""

import argparse
import dataclasses

import slantile as st
from slantile.cli import common

_STRATEGIES = {
    "scalar": "p1 is one number, so the tokens are the rows of one product",
    "batched": "the factors are small, so several tokens share each pass",
    "resident": "a token and both factors fit in cache together",
    "split": "strips of columns go through both products one after another",
}
_NOT_TAKEN = (
    "k",
    "dtype",
    "b_dtype",
    "a_layout",
    "b_layout",
    "batch",
    *common.QUANT_OPTIONS,
    "order",
    "group",
    "draw",
)


def run(args: argparse.Namespace) -> int:
    for name in _NOT_TAKEN:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to --op flat_quant")
    if args.tokens is None:
        raise ValueError("--op flat_quant needs --tokens")
    problem = {"tokens": args.tokens, "m": args.m, "n": args.n, "has_p2": not args.no_p2}
    plan = st.plan(op="flat_quant", **problem)
    if args.json:
        problem["op"] = args.op
        common.print_json({"problem": problem, "plan": dataclasses.asdict(plan)})
        return 0
    info = st.info()
    common.print_fields(
        {
            "problem": f"flat_quant, {args.tokens} x [{args.m}, {args.n}]"
            + (", without p2" if args.no_p2 else ""),
            "machine": f"{info['isa']}, {common.format_caches(info)}",
            "strategy": f"{plan.strategy}: {_STRATEGIES[plan.strategy]}",
            "tokens": f"{plan.tokens_per_pass} in each pass, {plan.strip_cols} columns at a time",
            "threads": f"{plan.threads} of {info['threads']}, {plan.threads_per_token} for a token",
            "scratch": f"{common.format_bytes(plan.scratch_bytes)} for each thread",
        }
    )
    return 0
