"""The decoder on models' folders, against transformers and against our own PyTorch layers."""

import os
import random
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits
from tiny_checkpoints import INT4, MIXED, MXFP4, write, write_ascend
from tiny_models import (
    STOCK,
    TOKENS,
    build,
    decoded,
    distance,
    edit_json,
    logits,
    save,
    torch,
    transformers,
)

import slantile as st
import slantile.torch
from slantile import llm, models
from slantile._architectures import ARCHITECTURES

RELEASED = Path(__file__).parent / "fixtures" / "0.2.0"
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
BIASES = {"attention_bias": True, "mlp_bias": True}
ORIGINAL = {"original_max_position_embeddings": 32}
LONGROPE = {"short_factor": [1, 1.5, 2, 3, 4, 5], "long_factor": [9] * 6} | ORIGINAL


def scaled(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 300.0} | parameters}


VARIANTS = [
    *((kind, {}) for kind in ARCHITECTURES),
    *((kind, WINDOW | BIASES | {"tie_word_embeddings": True}) for kind in ARCHITECTURES),
    ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0], "head_dim": 20}),
    ("llama", {"hidden_act": "gelu_pytorch_tanh", "num_key_value_heads": 1}),
    ("llama", scaled("linear", factor=3.0)),
    ("llama", scaled("dynamic", factor=3.0)),
    ("llama", scaled("llama3", factor=8.0, low_freq_factor=1, high_freq_factor=4, **ORIGINAL)),
    ("qwen2", scaled("yarn", factor=4.0, **ORIGINAL)),
    ("mistral", scaled("longrope", factor=4.0, **LONGROPE)),
]


def accelerated(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **STOCK)
    slantile.torch.accelerate(model)
    return model


@pytest.mark.parametrize(("kind", "fields"), VARIANTS)
def test_logits_are_transformers_and_have_the_bits_of_accelerate(kind, fields, tmp_path):
    original = build(kind, **fields)
    folder, exact = save(original, tmp_path), logits(original)
    result = decoded(llm.load(folder, "float32"))
    assert distance(result, exact) < 1e-5
    assert_same_bits(result.numpy(), logits(accelerated(folder)).numpy())
    narrow = llm.load(folder)
    assert narrow.dtype == "bfloat16"
    assert 1e-4 < ((decoded(narrow) - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.02


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save(build("mixtral", tie_word_embeddings=True), tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def quantized(source, tmp_path_factory):
    return write(source, tmp_path_factory.mktemp("quantized") / "out", MIXED)


def assert_equals_load(folder):
    expected = logits(models.load(folder))
    assert_same_bits(decoded(llm.load(folder, "float32")).numpy(), expected.numpy())
    model = llm.load(folder)
    assert model.dtype == "float16"
    assert ((decoded(model) - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.1


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_checkpoint_has_the_bits_of_load(kind, tmp_path):
    source = save(build(kind, **BIASES, tie_word_embeddings="moe" in kind), tmp_path / "source")
    assert_equals_load(write(source, tmp_path / "out", MIXED))


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_4_bit_activations_have_the_bits_of_load(source, format, tmp_path):
    assert_equals_load(write(source, tmp_path / "out", [format], format))


@pytest.mark.parametrize("scheme", ["w4a8", "w4a4", "mxfp4"])
def test_version_1_has_the_bits_of_load(scheme):
    assert_equals_load(RELEASED / scheme)


@pytest.mark.parametrize("kind", [INT4, MXFP4])
def test_vllm_ascends_layout_has_the_bits_of_load(kind, tmp_path):
    write_ascend(tmp_path, kind)
    assert_equals_load(tmp_path)


@pytest.mark.parametrize("which", ["source", "quantized"])
def test_chunks_batches_threads_and_instruction_sets_change_no_bit(which, request):
    model, rng = llm.load(request.getfixturevalue(which), "float16"), random.Random(0)
    expected = decoded(model).numpy()
    for isa in st.info()["isas"]:
        st.set_isa(isa)
        st.set_num_threads(rng.randint(1, 3))
        caches = [model.new_cache() for _ in TOKENS]
        while rows := [row for row, cache in enumerate(caches) if len(cache) < TOKENS.shape[1]]:
            rows = rng.sample(rows, rng.randint(1, len(rows)))
            spans = [slice(len(caches[r]), len(caches[r]) + rng.choice([1, 1, 2, 9])) for r in rows]
            batch = [(caches[r], TOKENS[r, s].numpy()) for r, s in zip(rows, spans, strict=True)]
            every = rng.random() < 0.5
            for row, span, result in zip(rows, spans, model.forward(batch, every), strict=True):
                assert_same_bits(result, expected[row, span][0 if every else -1 :])


def test_a_cache_is_copied_and_truncated(quantized):
    model, ids = llm.load(quantized), TOKENS[0].tolist()
    (whole,) = model.forward([(cache := model.new_cache(), ids)], all_logits=True)
    other = cache.copy()
    other.truncate(10)
    assert (len(cache), len(other)) == (24, 10)
    assert_same_bits(model.forward([(other, ids[10:12])])[0], whole[11:12])
    assert model.forward([]) == []


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16"), torch.float16])
def test_dtype_is_a_name_or_a_type(source, dtype):
    assert llm.load(source, dtype).dtype == "float16"
    with pytest.raises(TypeError, match="dtype is 'int8'"):
        llm.load(source, "int8")


def test_a_failed_call_loses_nothing(quantized):
    model, stranger = llm.load(quantized), llm.load(quantized)
    good, other = model.new_cache(), model.new_cache()
    model.forward([(good, [1, 2, 3]), (other, [4])])
    for pair, error, message in [
        ((other, [5, 260]), ValueError, "token 260, which is outside the vocabulary"),
        ((other, [-1]), ValueError, "token -1"),
        ((other, [2**70]), ValueError, "outside the vocabulary"),
        ((other, []), ValueError, "no tokens"),
        ((other, [0] * 128), ValueError, "129 tokens; the model's context is full at 128"),
        ((stranger.new_cache(), [1]), ValueError, "belongs to another model"),
        ((good, [1]), ValueError, "twice"),
        ((other, "text"), TypeError, "sequence 1 is .* a list of tokens"),
        ((other, [1.0]), TypeError, "a list of tokens"),
        ((None, [1]), TypeError, r"expected \(cache"),
    ]:
        with pytest.raises(error, match=message):
            model.forward([(good, [9, 9]), pair])
        assert (len(good), len(other)) == (3, 1)
    after, fresh = model.forward([(good, [7]), (model.new_cache(), [1, 2, 3, 7])])
    assert_same_bits(after, fresh)


def test_scaling_lengthens_the_context(tmp_path):
    original = build(max_position_embeddings=64, **scaled("yarn", factor=4.0))
    model, tokens = llm.load(save(original, tmp_path), "float32"), torch.arange(100)[None]
    assert model.context == 256
    assert distance(decoded(model, tokens), logits(original, tokens)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "more", "context"), [("dynamic", {}, 128), ("longrope", LONGROPE, 32)]
)
def test_the_context_ends_where_the_frequencies_would_change(kind, more, context, tmp_path):
    original = build(**scaled(kind, factor=4.0, **more))
    model, tokens = llm.load(save(original, tmp_path), "float32"), torch.arange(context)[None]
    assert distance(decoded(model, tokens), logits(original, tokens)) < 1e-5
    with pytest.raises(ValueError, match=f"full at {context}, .* rope_type, {kind}"):
        model.forward([(model.new_cache(), range(context + 1))])


def run_alone(folder, code):
    """In a process of its own, which must not import torch."""
    head = """
        import resource, signal, sys, time
        from slantile import llm
        def pages(field):
            return int(open("/proc/self/statm").read().split()[field])
        model = llm.load(sys.argv[1])
        cache = model.new_cache()
        (before,) = model.forward([(cache, [1, 2, 3])])
    """
    tail = """
        assert len(cache) == 3
        cache.truncate(2)
        assert (model.forward([(cache, [3])])[0] == before).all()
        assert not {"torch", "transformers", "huggingface_hub"} & set(sys.modules)
    """
    program = "".join(map(textwrap.dedent, (head, code, tail)))
    subprocess.run([sys.executable, "-c", program, folder], check=True, timeout=120)


@pytest.fixture(scope="module")
def long(quantized, tmp_path_factory):
    folder = shutil.copytree(quantized, tmp_path_factory.mktemp("long") / "out")
    edit_json(folder / "config.json", lambda config: config.update(max_position_embeddings=2**24))
    return folder


def test_too_little_memory_loses_nothing(long):
    code = """
        tokens, limits = [1] * 2**20, resource.getrlimit(resource.RLIMIT_AS)
        most = pages(0) * resource.getpagesize() + 2**26
        resource.setrlimit(resource.RLIMIT_AS, (most, limits[1]))
        try:
            model.forward([(cache, tokens)])
        except MemoryError as error:
            assert "memory" in str(error) or "allocated" in str(error), error
        resource.setrlimit(resource.RLIMIT_AS, limits)
    """
    run_alone(long, code)


def test_ctrl_c_stops_a_long_prefill(long):
    code = """
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
        start = time.thread_time()
        try:
            model.forward([(cache, [1] * 2**18)])
        except KeyboardInterrupt:
            assert time.thread_time() - start < 1.2
    """
    run_alone(long, code)


def test_10000_steps_leak_nothing(quantized):
    code = """
        def steps(count):
            for _ in range(count // 50):
                other = cache.copy()
                for token in range(50):
                    model.forward([(other, [token]), (model.new_cache(), [token, 1])])
            return pages(1) * resource.getpagesize()
        warm = steps(1000)
        assert steps(10000) - warm < 2**18
    """
    run_alone(quantized, code)


@pytest.mark.model
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        *(
            pytest.param(
                name,
                marks=pytest.mark.skipif(
                    not os.environ.get("SLANTILE_TEST_FULL"), reason="needs SLANTILE_TEST_FULL"
                ),
            )
            for name in (
                "HuggingFaceTB/SmolLM2-360M-Instruct",
                "ibm-granite/granite-3.1-1b-a400m-instruct",
            )
        ),
    ],
)
def test_a_real_model(name):
    wide, text = llm.load(name, "float32"), "The capital of France is Paris. def add(a, b): return"
    tokens = models.load_tokenizer(wide.folder)(text, return_tensors="pt").input_ids
    stock = transformers.AutoModelForCausalLM.from_pretrained(wide.folder, **STOCK)
    result, exact = decoded(wide, tokens), logits(stock, tokens)
    assert distance(result, exact) < 1e-4
    assert distance(decoded(llm.load(wide.folder), tokens), exact) < 0.05
    slantile.torch.accelerate(stock)
    assert_same_bits(result.numpy(), logits(stock, tokens).numpy())
