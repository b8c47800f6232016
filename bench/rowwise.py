"""Times the row-wise operators beside PyTorch's eager ones, and prints a Markdown table.

Both sides allocate their result and use the same threads. Their runs alternate, and each figure is
the median of nine.
"""

import statistics
import timeit
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

import slantile as st

Call = Callable[[], Tensor]
Case = tuple[str, Call, Call]


def cases(rows: int, dtype: torch.dtype) -> Iterator[Case]:
    x, up = torch.randn(2, rows, 2048).to(dtype)
    weight, bias = torch.randn(2, 2048).to(dtype)
    yield (
        "rms_norm",
        lambda: st.rms_norm(x, weight),
        lambda: torch.rms_norm(x, [2048], weight, 1e-6),
    )
    yield (
        "layer_norm",
        lambda: st.layer_norm(x, weight, bias),
        lambda: torch.layer_norm(x, [2048], weight, bias),
    )
    yield "softmax", lambda: st.softmax(x), lambda: x.softmax(-1)
    yield "log_softmax", lambda: st.log_softmax(x), lambda: x.log_softmax(-1)
    yield "silu", lambda: st.silu(x), lambda: functional.silu(x)
    yield "silu, gated", lambda: st.silu(x, up=up), lambda: functional.silu(x).mul_(up)
    yield "gelu", lambda: st.gelu(x), lambda: functional.gelu(x)
    yield (
        "gelu_tanh",
        lambda: st.gelu(x, approximate="tanh"),
        lambda: functional.gelu(x, approximate="tanh"),
    )
    yield "tanh", lambda: st.activate(x, "tanh"), x.tanh
    yield "sigmoid", lambda: st.activate(x, "sigmoid"), x.sigmoid

    q = x.view(1, rows, 32, 64).transpose(1, 2)
    cos, sin = st.rope_table(torch.arange(rows), st.rope_frequencies(64)[0], out_dtype=dtype)
    both_cos, signed_sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    yield (
        "rope",
        lambda: st.rope(q, cos, sin),
        lambda: (q * both_cos).addcmul_(q.roll(32, -1), signed_sin),
    )


def microseconds(calls: list[Call], repeats: int) -> list[float]:
    rounds = [[timeit.timeit(call, number=repeats) for call in calls] for _ in range(9)]
    return [statistics.median(times) / repeats * 1e6 for times in zip(*rounds, strict=True)]


def main() -> None:
    st.set_num_threads(torch.get_num_threads())
    table: dict[str, list[str]] = {}
    for rows, repeats in ((1, 1000), (512, 20)):
        for dtype in (torch.float32, torch.bfloat16):
            for name, ours, theirs in cases(rows, dtype):
                torch.testing.assert_close(ours(), theirs(), rtol=0.03, atol=0.03)
                times = microseconds([ours, theirs], repeats)
                digits = 1 if rows == 1 else 0
                table.setdefault(name, []).append(" / ".join(f"{t:.{digits}f}" for t in times))
    print(f"{st.info()['isa']}, {st.get_num_threads()} threads; microseconds, slantile / PyTorch\n")
    print("| Operator | 1 row, f32 | 1 row, bf16 | 512 rows, f32 | 512 rows, bf16 |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, cells in table.items():
        print("|", " | ".join([name, *cells]), "|")


if __name__ == "__main__":
    main()
