"""Whole models beside stock transformers.

The 4-bit model has Llama 3.2 1B's shapes and random weights. `accelerated` has the other rows.
"""

import contextlib
import dataclasses
import functools
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import slantile as st
from slantile._architectures import describe
from slantile._model_settings import SCHEMES, Settings
from slantile.bench import accelerated
from slantile.bench.case import Case, Contender, Result, Timing
from slantile.bench.suite import Row, Session

if TYPE_CHECKING:
    from torch import Tensor

_PROMPT_TOKENS, _CONTEXT_TOKENS, _NEW_TOKENS = 512, 32, 8
# This is relative to the norm of float32's result. An unrelated result has an error of 1.4.
_ALLOWED_ERROR = 0.35


@dataclasses.dataclass(frozen=True)
class Shape:
    hidden_size: int = 2048
    intermediate_size: int = 8192
    num_hidden_layers: int = 16
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    vocab_size: int = 128256

    def write_config(self, folder: Path) -> None:
        fields = dataclasses.asdict(self) | {"model_type": "llama", "tie_word_embeddings": True}
        (folder / "config.json").write_text(json.dumps(fields))


@functools.cache
def _stock_models(shape: Shape) -> dict[str, Any]:
    import torch

    from slantile.models import architecture

    with tempfile.TemporaryDirectory() as folder:
        shape.write_config(Path(folder))
        wide, narrow = (architecture.skeleton(Path(folder)) for _ in "12")
    generator = torch.Generator().manual_seed(0)
    values = {
        name: torch.empty(empty.shape).uniform_(-0.035, 0.035, generator=generator).bfloat16()
        if empty.ndim == 2
        else torch.ones(empty.shape).bfloat16()
        for name, empty in wide.named_parameters()
    }
    for model, dtype in ((wide, torch.float32), (narrow, torch.bfloat16)):
        model.load_state_dict(
            {k: v.to(dtype) for k, v in values.items()}, strict=False, assign=True
        )
        model.lm_head.weight = model.model.embed_tokens.weight
    return {"stock f32": wide, "stock bf16": narrow}


@functools.lru_cache(maxsize=1)
def _quantized_model(shape: Shape, scheme: str) -> tuple[Any, float]:
    """Returns the model, loaded from a checkpoint, and its layers' size as a share of bf16's."""
    import torch

    from slantile.models import checkpoint, load, transform
    from slantile.models.layers import QuantizedLayer
    from slantile.torch import FlatQuantLinear

    stock, formats = _stock_models(shape)["stock bf16"], SCHEMES[scheme]
    others, groups = dict(stock.named_parameters()), []
    generator = torch.Generator().manual_seed(0)
    described = describe(stock.config.to_dict(), Path("config.json"))
    for block in described.blocks:
        for site, sizes in zip(block.sites, transform.factor_sizes(described, block), strict=True):
            _, p1, p2 = transform.random_rotation(*sizes, torch.empty(0), generator).storable()
            group = {}
            for name in (layer.name for layer in site.layers):
                rows = others.pop(f"{name}.weight").float()
                weight = st.flat_quant(rows, p1, p2, format=formats.weights)
                group[name] = QuantizedLayer(weight, None, p1, p2, formats.activations)
            groups.append(group)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shape.write_config(folder)
        part = checkpoint.write_groups(folder / "all.safetensors", groups, others)
        checkpoint.write_manifest(folder, [part], {})
        model = load(folder, device="cpu")
    layers = [module for module in model.modules() if isinstance(module, FlatQuantLinear)]
    held = sum(buffer.nbytes for buffer in torch.nn.ModuleList(layers).buffers())
    return model, held / sum(2 * layer.in_features * layer.out_features for layer in layers)


def _error(result: "Tensor", exact: "Tensor") -> float:
    return float((result - exact).norm() / exact.norm()) / _ALLOWED_ERROR


class _Models:
    def __init__(self, shape: Shape, scheme: str) -> None:
        import torch

        torch.set_num_threads(st.get_num_threads())
        with torch.no_grad():
            ours, share = _quantized_model(shape, scheme)
        self.models = {"slantile": ours, **_stock_models(shape)}
        self.facts = {"quantised layers' share of bf16 bytes": share}
        self.tokens = torch.randint(
            shape.vocab_size, (1, _PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)
        )
        self.flop_per_token = 2 * sum(
            p.numel() for p in self.models["stock f32"].model.layers.parameters()
        )

    def logits(self, name: str, tokens: int, _turn: int = 0) -> "Tensor":
        import torch

        with torch.inference_mode():
            output = self.models[name](self.tokens[:, :tokens], logits_to_keep=1, use_cache=True)
        last: Tensor = output.logits.float()
        return last

    def check_layers(self, logits: "Tensor", _turn: int) -> float:
        """Checks each layer alone, since random blocks amplify 4-bit errors in the logits."""
        errors = []

        def compare(exact: Any, _layer: Any, inputs: tuple["Tensor"], output: "Tensor") -> None:
            errors.append(_error(output, exact(inputs[0].float())))

        with contextlib.ExitStack() as hooks:
            for name, exact in self.models["stock f32"].named_modules():
                if name.endswith(("_proj", "lm_head")):
                    layer = self.models["slantile"].get_submodule(name)
                    hooks.enter_context(
                        layer.register_forward_hook(functools.partial(compare, exact))
                    )
            self.logits("slantile", _CONTEXT_TOKENS)
        return max(errors) if logits.isfinite().all() else math.inf

    def prefill(self, tokens: int, **more: Any) -> Case:
        exact = self.logits("stock f32", tokens)
        ours, *peers = (
            (name, functools.partial(self.logits, name, tokens)) for name in self.models
        )
        return Case(
            [Contender(*ours, ours=True, check=self.check_layers), *(Contender(*p) for p in peers)],
            lambda logits, _: _error(logits, exact),
            self.flop_per_token * tokens,
            facts=self.facts,
            **more,
        )


def prefill(shape: Shape, scheme: str, session: Session, _dtype: str) -> Case:
    models = _Models(shape, scheme)
    preview = models.prefill(_CONTEXT_TOKENS)
    return models.prefill(_PROMPT_TOKENS, preview=preview)


def decode(shape: Shape, scheme: str, session: Session, _dtype: str) -> Result:
    from slantile.models import evaluation

    models = _Models(shape, scheme)
    case, prompt = models.prefill(_CONTEXT_TOKENS), models.tokens[:, :_CONTEXT_TOKENS]
    # A Timing's rate counts units of 10^9, so a work of 10^9 makes it tokens a second.
    timings = [
        Timing(each.name, each.ours, 1e9, (each.check or case.check)(each.run(0), 0), [])
        for each in case.contenders
    ]
    for done in range(session.timer.rounds):
        session.timer.show(f"round {done + 1}")
        for timing in timings:
            speed = evaluation.speed(models.models[timing.name], prompt, _NEW_TOKENS)
            timing.samples.append(1 / speed.decode)
    return Result(timings, "tokens/s", facts=models.facts)


def rows() -> Iterator[Row]:
    for scheme in SCHEMES:
        for phase in (prefill, decode):
            build = functools.partial(phase, Shape(), scheme)
            yield Row(f"{phase.__name__}-{scheme}", build, default=scheme == Settings().scheme)
    yield from accelerated.rows()
