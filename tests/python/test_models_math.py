"""The parts of calibration, each against what it should achieve."""

import pytest
from tiny_models import TOKENS, build, distance, save, torch

import slantile as st
from slantile._architectures import ARCHITECTURES, DOWN, GATE_UP
from slantile._formats import FORMATS
from slantile._model_settings import SCHEMES
from slantile.models import (
    architecture,
    gptq,
    hidden_states,
    learning,
    loading,
    planning,
    rounding,
    sensitivity,
    transform,
)
from slantile.models.block import Block, Routing


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("cols", [1, 33, 96])
@pytest.mark.parametrize(
    ("format", "clip", "options"),
    [
        ("int4", 0.75, {"clip_ratio": 0.75}),
        ("int8", 1.0, {}),
        ("mxfp4", 1.0, {"dst_max": 6.0}),
        ("mxfp4", 6 / 7, {"dst_max": 7.0}),
    ],
)
def test_simulated_rounding_is_that_of_the_kernels(format, clip, options, cols):
    x = randn(50, cols) * randn(50, 1, seed=1).mul(4).exp()
    x[0] = 0
    real = st.dequantize(st.quantize(x, format, **options))
    assert torch.equal(rounding.simulate(x, format, clip), real)
    if format != "int8":
        assert torch.equal(st.dequantize(gptq.round_to_nearest(x, format, clip)), real)


def test_gradients_pass_straight_through_all_but_clipped_values():
    x, clip = torch.tensor([[0.3, -1.2, 9.0, 14.0]], requires_grad=True), torch.tensor(0.5)
    rounding.simulate(x, "int4", clip.requires_grad_()).sum().backward()
    # The scale is 1. Its gradient is the rounding error of a kept value, and a clipped one's code.
    to_scale = -0.3 + 0.2 + 7 + 7
    torch.testing.assert_close(x.grad, torch.tensor([[1, 1, 0, to_scale / 14]]))
    torch.testing.assert_close(clip.grad, torch.tensor(to_scale * 2))


@pytest.mark.parametrize("size", [1, 2, 9, 24, 32, 43, 48, 112, 148, 256])
def test_flat_rotations_are_orthogonal_and_flat(size):
    rotation = transform.flat_rotation(size)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(size), atol=2e-5, rtol=0)
    assert rotation.abs().max() <= (2 / size) ** 0.5 + 1e-6


def test_balancing_keeps_the_product_and_beats_a_rotation():
    x, w = randn(400, 35) * randn(35, seed=1).exp(), randn(60, 35, seed=2) * randn(35, seed=3).exp()
    balanced = transform.balanced(x, w, 5, 7, torch.arange(35), 0.01)
    tokens, weights = balanced.of_tokens(x), balanced.of_weights(w)
    assert distance(tokens @ weights.T, x @ w.T) < 1e-5
    assert tokens.norm() * weights.norm() < 0.6 * x.norm() * w.norm()


@pytest.mark.parametrize("format", ["int4", "int5", "int6", "mxfp4"])
def test_error_compensation_beats_nearest_rounding(format):
    x = randn(2000, 150) * 0.3 + randn(2000, 20, seed=1) @ randn(20, 150, seed=2) / 4
    w = randn(40, 150, seed=3)
    clip = max(0.85, rounding.NORMAL_CLIPS[format])
    plain = st.dequantize(gptq.round_to_nearest(w, format, clip))
    compensated = st.dequantize(gptq.round_with_feedback(w, x.T @ x, format, clip))
    assert (x @ (compensated - w).T).norm() < 0.5 * (x @ (plain - w).T).norm()


def first_block(model, folder):
    source = loading.open_reader(save(model, folder))
    skeleton = architecture.skeleton(folder)
    states = model(TOKENS, output_hidden_states=True).hidden_states
    inputs, outputs = (state.flatten(0, 1) for state in states[:2])
    return Block(skeleton, source, 0, TOKENS.shape[1], inputs), inputs, outputs


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        *((kind, {}) for kind in ARCHITECTURES if kind != "llama"),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": True}),
    ],
)
def test_a_block_equals_transformers_whatever_scales_it_absorbs(kind, fields, tmp_path):
    block, inputs, outputs = first_block(build(kind, **fields), tmp_path)
    assert distance(block(inputs, block.sites), outputs) < 1e-5
    for site, experts in enumerate(block.sites):
        scales = randn(len(experts), 100, seed=site).exp()[:, block.scale_sources(site)]
        block.absorb(site, scales if site == DOWN else scales[0])
    assert distance(block(inputs, block.sites), outputs) < 1e-5


@pytest.mark.parametrize("scheme", ["w4a4", "mxfp4"])
def test_learning_improves_on_a_poor_start(scheme):
    x, w = randn(400, 35) * randn(35, seed=1).exp(), randn(60, 35, seed=2)
    formats, start = SCHEMES[scheme], transform.identity(5, 7, x)

    def error(steps):
        generator = torch.Generator().manual_seed(0)
        found, clip = learning.learn(x, w, start, torch.arange(35), formats, steps, generator)
        weights = gptq.round_to_nearest(found.of_weights(w), formats.weights, 0.8)
        tokens = rounding.simulate(found.of_tokens(x), formats.activations, clip)
        return distance(tokens @ st.dequantize(weights).T, x @ w.T) ** 2

    assert error(40) < 0.8 * error(0)


def test_the_heads_gradient_predicts_the_kl_divergence():
    inputs, table, error = randn(20000, 8), randn(30, 8, seed=1), randn(20000, 8, seed=2) / 50
    gradient, frequencies = sensitivity.at_head(inputs, table, torch.Generator().manual_seed(0))
    exact, moved = ((rows @ table.T).double().log_softmax(1) for rows in (inputs, inputs + error))
    divergence = float((exact.exp() * (exact - moved)).sum())
    assert float((gradient * error).sum(1).square().sum() / 2) == pytest.approx(divergence, rel=0.1)
    torch.testing.assert_close(frequencies, exact.exp().mean(0).float())


@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_the_gradient_through_a_block_is_that_of_transformers(kind, tmp_path):
    model = build(kind)
    block, inputs, _ = first_block(model, tmp_path)
    embedded = model.model.embed_tokens(TOKENS).requires_grad_()
    states = model(inputs_embeds=embedded, output_hidden_states=True).hidden_states
    gradient = randn(*states[1].shape)
    (expected,) = torch.autograd.grad(states[1], states[0], gradient)
    found, _ = sensitivity.through_block(block, inputs, gradient.flatten(0, 1))
    assert distance(found, expected.flatten(0, 1)) < 1e-4


def test_condensed_rows_keep_their_covariance():
    rows = randn(5000, 12) * randn(12, seed=1).exp() * randn(5000, 1, seed=2).mul(2).exp()
    few = planning.condensed(rows, 500)
    assert len(few) == 500
    assert distance(few.T @ few, rows.T @ rows) < 0.03
    assert not planning.condensed(rows * 0, 500).any()


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("bits", [4, 4.9, 5.5, 6.7, 8])
def test_bits_go_to_the_costliest_layers_within_the_budget(kind, bits, tmp_path):
    model = loading.open_reader(save(build(kind), tmp_path)).description
    layers = [layer for block in model.blocks for site in block.sites for layer in site.layers]
    rows = {layer: layer.outputs * max(1, layer.experts) for layer in layers}
    costs = {layer.name: float(rows[layer] * layer.inputs) for layer in layers}
    costs[layers[2].name] *= 1000
    costs[layers[3].name] /= 1000
    formats = planning.choose_formats(model, costs, bits)
    widths = [FORMATS[formats[layer.name]].bits for layer in layers]
    if bits == 4:
        assert set(widths) == {4}
        return
    used = sum(rows[n] * (n.inputs * width + 32) for n, width in zip(layers, widths, strict=True))
    assert bits - 0.5 < used / sum(rows[layer] * layer.inputs for layer in layers) <= bits
    assert widths[2] == 8
    for block in model.blocks:
        assert len({formats[layer.name] for layer in block.sites[GATE_UP].layers}) == 1


def test_a_rare_expert_borrows_the_tokens_that_nearly_chose_it():
    logits = torch.tensor([[3.0, 0, -9], [3, 0, 2.9], [0, 1, 5], [0, 3, 2], [0, 3, -5]])
    routing = Routing(logits, logits.argmax(1, keepdim=True), torch.ones(5, 1))
    tokens, shares, weights = hidden_states.visitors(routing, 2, 3)
    assert (tokens.tolist(), shares[:, 0].tolist()) == ([1, 2, 3], [0, 1, 0])
    assert weights[:, 0].tolist() == [0.5, 1.0, 0.5]
    assert hidden_states.visitors(routing, 1, 1)[0].tolist() == [3, 4]
