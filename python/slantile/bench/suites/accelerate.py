"""Trained models from Hugging Face after `accelerate`, beside stock transformers."""

import copy
import functools
import random
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import TYPE_CHECKING, Any

import slantile as st
from slantile.bench.case import Result, Timing
from slantile.bench.data import SHORT_NAMES
from slantile.bench.suite import Row, Session

if TYPE_CHECKING:
    from torch import Tensor

_DECODERS = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_PROMPT_TOKENS, _CONTEXT_TOKENS, _NEW_TOKENS = 512, 32, 16
_SENTENCES, _SENTENCE_WORDS = 32, (8, 48)
# These are relative to the norm of stock float32's result.
_ALLOWED_ERRORS = {"float32": 1e-3, "bfloat16": 0.1}
# A router needs real text to choose as it would in use. This is from Python's own help.
_WORDS = topics["execmodel"].split()


def _sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class _Models:
    """The accelerated model, and the stock one in each of `stock_dtypes`, float32 first."""

    def __init__(self, name: str, maker: str, dtype: str, stock_dtypes: tuple[str, ...]) -> None:
        import torch
        import transformers

        from slantile.torch import accelerate

        torch.set_num_threads(st.get_num_threads())
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        load = getattr(transformers, maker).from_pretrained
        stock = {each: load(name, dtype=getattr(torch, each)) for each in stock_dtypes}
        self.models = [("slantile", dtype, accelerate(_sharing_weights(stock[dtype])))]
        for each, model in stock.items():
            self.models.append((f"stock {SHORT_NAMES[each]}", each, model))
            # On a CPU, transformers' loop over the experts can be faster than its default.
            if hasattr(model.config, "num_local_experts"):
                looping = _sharing_weights(model)
                looping.set_experts_implementation("eager")
                self.models.append((f"stock {SHORT_NAMES[each]}, eager", each, looping))

    def prompt(self, length: int) -> "Tensor":
        ids: Tensor = self.tokenizer(" ".join(_WORDS), return_tensors="pt").input_ids[:, :length]
        return ids

    def compare(
        self, session: Session, checked: dict[str, Any], seconds_per_token: Callable[[Any], float]
    ) -> Result:
        """Checks each model's output for the inputs `checked`, then times the models in turn."""
        import torch

        from slantile.torch import coverage

        with torch.inference_mode():
            results = [model(**checked)[0].float() for *_, model in self.models]
            errors = [float((each - results[1]).norm() / results[1].norm()) for each in results]
            # A Timing's rate counts units of 10^9, so a work of 10^9 makes it tokens a second.
            timings = [
                Timing(name, name == "slantile", 1e9, error / _ALLOWED_ERRORS[dtype], [])
                for (name, dtype, _), error in zip(self.models, errors, strict=True)
            ]
            for done in range(session.timer.rounds):
                session.timer.show(f"round {done + 1}")
                for timing, (*_, model) in zip(timings, self.models, strict=True):
                    timing.samples.append(seconds_per_token(model))
        share = coverage(self.models[0][2], **checked).share
        return Result(timings, "tokens/s", facts={"share of multiply-adds on slantile": share})


def _seconds(model: Any, **inputs: Any) -> float:
    start = time.perf_counter()
    model(**inputs)
    return time.perf_counter() - start


def prefill(name: str, session: Session, dtype: str) -> Result:
    models = _Models(name, "AutoModelForCausalLM", dtype, ("float32", "bfloat16"))
    inputs = {"input_ids": models.prompt(_PROMPT_TOKENS), "logits_to_keep": 1}
    checked = inputs | {"logits_to_keep": _CONTEXT_TOKENS}
    return models.compare(session, checked, lambda m: _seconds(m, **inputs) / _PROMPT_TOKENS)


def decode(name: str, session: Session, dtype: str) -> Result:
    from slantile.models.evaluation import speed

    models = _Models(name, "AutoModelForCausalLM", dtype, ("float32", "bfloat16"))
    prompt = models.prompt(_CONTEXT_TOKENS)
    return models.compare(
        session, {"input_ids": prompt}, lambda m: 1 / speed(m, prompt, _NEW_TOKENS).decode
    )


def embed(session: Session, dtype: str) -> Result:
    models, draw = _Models(_ENCODER, "AutoModel", dtype, ("float32",)), random.Random(0)
    starts = draw.sample(range(len(_WORDS) - _SENTENCE_WORDS[1]), _SENTENCES)
    sentences = [" ".join(_WORDS[i : i + draw.randint(*_SENTENCE_WORDS)]) for i in starts]
    inputs = dict(models.tokenizer(sentences, padding=True, return_tensors="pt"))
    tokens = int(inputs["attention_mask"].sum())
    return models.compare(session, inputs, lambda m: _seconds(m, **inputs) / tokens)


def rows() -> Iterator[Row]:
    for short, name in _DECODERS.items():
        for phase in (prefill, decode):
            build, label = functools.partial(phase, name), f"{short}-{phase.__name__}"
            yield Row(label, build, ("bfloat16", "float32"), default=short == "135m")
    yield Row("minilm", embed, ("float32",))
