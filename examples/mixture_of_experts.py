"""A mixture-of-experts layer, 64 experts and 8 for each token, as three grouped products."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import slantile as st

TOKENS, HIDDEN, INNER, EXPERTS, TOP = 96, 512, 256, 64, 8

Array = NDArray[Any]


def random_weights(rng: np.random.Generator, *shape: int) -> Array:
    values: Array = rng.standard_normal(shape, np.float32) / np.float32(shape[-2]) ** 0.5
    return values.astype(ml_dtypes.bfloat16)


def swiglu(gate: Array, up: Array) -> Array:
    activated: Array = gate / (1 + np.exp(-gate)) * up
    return activated.astype(ml_dtypes.bfloat16)


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((TOKENS, HIDDEN), np.float32).astype(ml_dtypes.bfloat16)
    router = random_weights(rng, HIDDEN, EXPERTS)
    popularity = rng.standard_normal(EXPERTS, np.float32)  # skewed, so some experts get no token
    gate, up = (random_weights(rng, EXPERTS, HIDDEN, INNER) for _ in range(2))
    down = random_weights(rng, EXPERTS, INNER, HIDDEN)

    scores = st.matmul(x, router, bias=popularity, out_dtype="float32")
    chosen = np.argsort(-scores, axis=1)[:, :TOP]
    shares = np.exp(np.take_along_axis(scores, chosen, axis=1))
    shares /= shares.sum(axis=1, keepdims=True)

    # One row for each pair of token and expert, with each expert's rows together.
    by_expert = np.argsort(chosen, axis=None, kind="stable")
    sizes = np.bincount(chosen.ravel(), minlength=EXPERTS)
    rows = x[by_expert // TOP]
    inner = swiglu(*(st.grouped_matmul(rows, w, sizes, out_dtype="float32") for w in (gate, up)))
    outputs = st.grouped_matmul(inner, down, sizes, out_dtype="float32")

    by_token = outputs[np.argsort(by_expert)].reshape(TOKENS, TOP, HIDDEN)
    y = (shares[..., None] * by_token).sum(axis=1)
    print(f"{len(rows)} rows over {EXPERTS} experts gave an output of shape {y.shape}")
    print(f"{np.sum(sizes == 0)} experts were empty, and the busiest had {sizes.max()} rows")

    assert (sizes == 0).any()
    for (token, slot), expert in np.ndenumerate(chosen):
        alone = swiglu(*(st.matmul(x[token], w[expert], out_dtype="float32") for w in (gate, up)))
        expected = st.matmul(alone, down[expert], out_dtype="float32")
        assert np.array_equal(by_token[token, slot], expected)
    print("every row is identical to matmul on that token alone")


if __name__ == "__main__":
    main()
