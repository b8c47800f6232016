"""The parts of calibration, each against what it should achieve."""

import pytest
from tiny_models import TOKENS, build, distance, save, torch

import slantile as st
from slantile._model_settings import SCHEMES
from slantile.models import architecture, gptq, learning, loading, rounding, transform
from slantile.models.algebra import relative_error
from slantile.models.block import Block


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


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_error_compensation_beats_nearest_rounding(format):
    x = randn(2000, 150) * 0.3 + randn(2000, 20, seed=1) @ randn(20, 150, seed=2) / 4
    w = randn(40, 150, seed=3)
    plain = st.dequantize(gptq.round_to_nearest(w, format, 0.85))
    compensated = st.dequantize(gptq.round_with_feedback(w, x.T @ x, format, 0.85))
    assert (x @ (compensated - w).T).norm() < 0.5 * (x @ (plain - w).T).norm()


def first_block(model, folder):
    source = loading.open_reader(save(model, folder))
    skeleton = architecture.skeleton(folder)
    states = model(TOKENS, output_hidden_states=True).hidden_states
    inputs, outputs = (state.flatten(0, 1) for state in states[:2])
    return Block(skeleton, source, 0, TOKENS.shape[1], inputs), inputs, outputs, skeleton


@pytest.mark.parametrize("kind", architecture.MODEL_TYPES)
def test_a_block_equals_transformers_whatever_scales_it_absorbs(kind, tmp_path):
    biases = {"attention_bias": True, "mlp_bias": True} if kind == "llama" else {}
    block, inputs, outputs, _ = first_block(build(kind, **biases), tmp_path)
    assert distance(block(inputs, block.sites), outputs) < 1e-5
    for site in range(len(block.sites)):
        block.absorb(site, randn(100, seed=site).exp()[block.scale_sources(site)])
    assert distance(block(inputs, block.sites), outputs) < 1e-5


@pytest.mark.parametrize("scheme", ["w4a4", "mxfp4"])
def test_learning_improves_on_a_poor_start(scheme, tmp_path, monkeypatch):
    monkeypatch.setattr(transform, "balanced", lambda x, w, m, n, *_: transform.identity(m, n, x))
    block, inputs, outputs, skeleton = first_block(build(), tmp_path)
    formats, sizes = SCHEMES[scheme], architecture.factor_sizes(skeleton)

    def simulated(layers, recipe):
        clips = recipe.weight_clip[:, None]
        w = rounding.simulate(recipe.transform.of_weights(layers.weight), formats.weights, clips)
        tokens = recipe.transform.of_tokens
        return lambda x: rounding.simulate(tokens(x), formats.activations, recipe.token_clip) @ w.T

    def error(steps):
        generator = torch.Generator().manual_seed(0)
        recipes = learning.learn(
            block, inputs, outputs, sizes, formats, steps, generator, lambda: 0
        )
        return relative_error(block(inputs, list(map(simulated, block.sites, recipes))), outputs)

    assert error(40) < 0.8 * error(0)
