"""Quantises the head and the embedding, the two tables with a row for each word."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from slantile import _core
from slantile._architectures import EMBEDDING, FINAL_NORM, HEAD
from slantile._model_settings import SCHEMES, Settings
from slantile._quant import Quantized
from slantile.models import gptq, planning, rounding, sensitivity, transform
from slantile.models.algebra import kronecker, mean_square
from slantile.models.layers import QuantizedLayer, QuantizedTable
from slantile.models.reader import Reader
from slantile.models.transform import Transform

_ROWS_PER_STEP = 4096
_SAMPLED_WORDS = 2048


def _round_table(
    table: Tensor, found: Transform, round_rows: Callable[[Tensor], Quantized]
) -> Quantized:
    """A table can be far larger than a block, so only some of its rows are in float32 at a time."""
    parts = [
        round_rows(found.of_weights(rows.to(found.p1))) for rows in table.split(_ROWS_PER_STEP)
    ]
    codes = torch.cat([part.codes.cpu() for part in parts])
    scales = torch.cat([part.scales.cpu() for part in parts])
    return Quantized(codes, scales, parts[0].format, (table.shape[0], table.shape[1]))


def _typical_rows(table: Tensor, frequencies: Tensor) -> Tensor:
    """Some rows of a table: half for words as often as they are predicted, half for any word."""
    ends = (frequencies.cpu() + 1 / len(table)).cumsum(0)
    marks = (torch.arange(_SAMPLED_WORDS) + 0.5) * (ends[-1] / _SAMPLED_WORDS)
    return table[torch.searchsorted(ends, marks)].to(frequencies)


def look_up(table: QuantizedTable, ids: Tensor) -> Tensor:
    """The rows of a quantised embedding, in float32."""
    stored, shape = table.weight, (len(ids), table.weight.shape[1])
    rows = _core.dequantize(Quantized(stored.codes[ids], stored.scales[ids], stored.format, shape))
    return kronecker(rows.to(table.p1), table.p1.T, table.p2.T) * table.scale


class Tables:
    """A model's two tables. `gradient` measures the head, and `quantize` then uses that."""

    def __init__(self, source: Reader, is_tied: bool, generator: torch.Generator) -> None:
        self._source, self._model, self._generator = source, source.description, generator
        self._is_tied = is_tied
        self._norm = source.parameter(f"{FINAL_NORM}.weight", [self._model.hidden])

    def _view(self, name: str) -> Tensor:
        """Such a view is not kept, since it would keep all that is read of its file in memory."""
        shape = (self._model.vocabulary, self._model.hidden)
        return self._source.parameter(
            f"{EMBEDDING if self._is_tied else name}.weight", shape, False
        )

    def gradient(self, rows: Tensor) -> Tensor:
        """The gradient of the last block's output `rows`, as `sensitivity` defines it."""
        with torch.enable_grad():
            rows = rows.clone().requires_grad_()
            inputs = functional.rms_norm(rows, rows.shape[1:], self._norm.to(rows), self._model.eps)
            scaled = inputs / self._model.logits_divisor
        # The CPU's kernels read a 16-bit table as it is.
        head = self._view(HEAD) if rows.is_cpu else self._view(HEAD).to(rows)
        self._inputs = inputs.detach()
        self._gradient, self._frequencies = sensitivity.at_head(
            scaled.detach(), head, self._generator
        )
        return torch.autograd.grad(scaled, rows, self._gradient)[0]

    def quantize(
        self, sizes: tuple[int, int], settings: Settings
    ) -> tuple[QuantizedLayer, QuantizedTable, Tensor]:
        """The head, the embedding, and the final norm's weight with the head's scale in it."""
        scheme, inputs = SCHEMES[settings.scheme], self._inputs
        channels = torch.arange(inputs.shape[1], device=inputs.device)
        # The head always takes 8-bit tokens, whatever the blocks take.
        head_settings = Settings(
            scheme="w8a8" if scheme.head == "int8" else "w4a8",
            transform=settings.transform,
            rounding=settings.rounding,
        )
        found, clip = planning.fit(
            planning.condensed(inputs * mean_square(self._gradient).sqrt(), _SAMPLED_WORDS),
            self._gradient,
            _typical_rows(self._view(HEAD), self._frequencies),
            sizes,
            channels,
            head_settings,
            self._generator,
        )
        options, hessian = rounding.token_options("int8", clip), None
        if gptq.is_used(scheme.head, settings):
            tokens = _core.flat_quant(inputs * found.scale, *found[1:], format="int8", **options)
            hessian = gptq.hessian([(tokens, 1.0)], inputs)
        weight = _round_table(
            self._view(HEAD),
            found,
            lambda rows: gptq.round_as(rows, hessian, scheme.head, settings),
        )
        head = QuantizedLayer(weight, None, found.p1, found.p2, "int8", **options)
        norm = self._norm.to(inputs) * found.scale
        if not self._is_tied:
            found = transform.flat(*sizes, inputs).storable()
            clip = rounding.NORMAL_CLIPS[scheme.embedding]
            weight = _round_table(
                self._view(EMBEDDING),
                found,
                lambda rows: gptq.round_to_nearest(rows, scheme.embedding, clip),
            )
        return head, QuantizedTable(weight, found.p1, found.p2, found.scale), norm
