"""Measures how much an error at each site would change the model's predictions.

To second order, a small error d in a token's values raises the KL divergence by (g . d)^2 / 2 on
average, where g is a gradient whose covariance is the Fisher information. One backward pass through
the unquantised model gives such a gradient at every site.
"""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from slantile.models.algebra import batches, mean_square, product
from slantile.models.block import Affine, Block

_LOGITS_PER_STEP = 1 << 23


class Sensitivity(NamedTuple):
    """What was seen at one site, or at one expert of it. It has no rows if no token came."""

    tokens: Tensor  # The inputs, each times the size of the gradient of its outputs.
    gradients: Tensor  # The inputs' gradients, each times the size of its input.
    outputs: Tensor  # For each output, the sum of its gradient squared times the input squared.


def _summary(inputs: Tensor, of_inputs: Tensor, of_outputs: Tensor) -> Sensitivity:
    sizes = mean_square(inputs).sqrt()
    return Sensitivity(
        inputs * mean_square(of_outputs).sqrt(),
        of_inputs * sizes,
        (of_outputs * sizes).square_().sum(0),
    )


def _joined(parts: list[Sensitivity], weight: Tensor) -> Sensitivity:
    tokens, gradients, outputs = zip(
        Sensitivity(weight[:0], weight[:0], weight.new_zeros(len(weight))), *parts, strict=True
    )
    return Sensitivity(torch.cat(tokens), torch.cat(gradients), torch.stack(outputs).sum(0))


def at_head(inputs: Tensor, table: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The gradient of the head's inputs, and the mean probability of each word of the vocabulary.

    The logits are `inputs @ table.T`. Their gradient is random, with the softmax's covariance.
    """
    gradient, frequencies = torch.empty_like(inputs), inputs.new_zeros(len(table))
    step = max(16, _LOGITS_PER_STEP // len(table))
    for rows, result in zip(inputs.split(step), gradient.split(step), strict=True):
        chances = product(rows, table.T).softmax(1)
        signs = torch.randint(2, chances.shape, generator=generator, dtype=torch.int8)
        noise = chances.sqrt().mul_(signs.to(rows.device).mul_(2).sub_(1))
        result.copy_(product(noise.addcmul_(chances, noise.sum(1, keepdim=True), value=-1), table))
        frequencies += chances.sum(0)
    return gradient, frequencies / len(inputs)


def through_block(
    block: Block, rows: Tensor, gradient: Tensor
) -> tuple[Tensor, list[list[Sensitivity]]]:
    """From the gradient of a block's output: that of its input `rows`, and each site's measures."""
    parts: list[list[list[Sensitivity]]] = [[[] for _ in site] for site in block.sites]
    seen: list[tuple[list[Sensitivity], Tensor, Tensor]] = []

    def record(layers: Affine, found: list[Sensitivity], tokens: Tensor) -> Tensor:
        seen.append((found, tokens, layers(tokens)))
        return seen[-1][2]

    sites = [
        [functools.partial(record, *pair) for pair in zip(site, found, strict=True)]
        for site, found in zip(block.sites, parts, strict=True)
    ]
    result = torch.empty_like(rows)
    for batch in batches(len(rows), block.length):
        with torch.enable_grad():
            start = rows[batch].clone().requires_grad_()
            output = block(start, sites)
        wanted = [start, *(tensor for _, *tensors in seen for tensor in tensors)]
        result[batch], *rest = torch.autograd.grad(output, wanted, gradient[batch])
        for (found, tokens, _), *gradients in zip(seen, rest[::2], rest[1::2], strict=True):
            found.append(_summary(tokens.detach(), *gradients))
        seen.clear()
    return result, [
        [_joined(found, layers.weight) for layers, found in zip(*pair, strict=True)]
        for pair in zip(block.sites, parts, strict=True)
    ]


def forward_and_back(
    embedded: Tensor,
    read_block: Callable[[int], Block],
    blocks: int,
    at_end: Callable[[Tensor], Tensor],
    folder: Path,
    on_forward: Callable[[], None],
) -> Iterator[tuple[int, Block, list[list[Sensitivity]]]]:
    """Each block with its index and its measures, from the last to the first.

    `at_end` turns the last block's output into its gradient. The blocks' inputs wait in a
    temporary file in `folder`, so that memory holds one block at a time.
    """
    rows, narrow = embedded, torch.empty(embedded.shape, dtype=torch.bfloat16)
    buffer = narrow.view(torch.uint8).numpy().data
    with tempfile.TemporaryFile(dir=folder) as file:
        for index in range(blocks):
            narrow.copy_(rows)
            file.write(buffer)
            block = read_block(index)
            rows = torch.cat(
                [block(rows[b], block.sites) for b in batches(len(rows), block.length)]
            )
            del block
            on_forward()
        gradient = at_end(rows)
        for index in reversed(range(blocks)):
            file.seek(index * buffer.nbytes)
            file.readinto(buffer)
            block = read_block(index)
            gradient, measures = through_block(block, narrow.to(embedded), gradient)
            yield index, block, measures
            del block, measures
