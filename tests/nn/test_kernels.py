"""Each compiled operation against plain torch, forward and back."""

import os
import platform
import subprocess
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional

from lcerank.nn.architectures.bert import BertConfig
from lcerank.nn.backends.cpu.kernels.tile import INT8
from lcerank.nn.backends.cpu.ops import CpuOps, PackedWeights
from lcerank.nn.backends.pytorch.ops import TorchOps
from lcerank.nn.batch import PackedBatch, Pair

CONFIG = BertConfig(
    vocab_size=10,
    max_sequence_length=600,
    segment_count=2,
    hidden_size=128,
    intermediate_size=320,
    head_count=2,
    layer_count=2,
    norm_epsilon=1e-12,
    dropout=0.1,
    head_dropout=0.1,
    embedding_size=128,
    model_type="bert",
)
TOLERANCE = {"fp32": 1e-5, "bf16": 2e-2, "int8": 3e-2}  # As a share of the largest value.
COUNTS = [1, 7, 33, 255, 512, 1301]
LENGTHS = st.lists(st.integers(1, 140), min_size=1, max_size=3)


def random(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed + sum(size)))


@pytest.fixture(autouse=True, scope="module")
def our_own_products():
    with mock.patch.multiple("lcerank.nn.backends.cpu.ops", _BF16_IN_TORCH=False, _INT8_ATTENTION=INT8):
        yield


def make_ops(precision):
    weights = {name: random(*size, seed=seed) for seed, (name, size) in enumerate(CONFIG.get_weight_shapes().items())}
    packed_weights = PackedWeights(CONFIG, precision, training=precision != "int8")
    packed_weights.workspace._scratch.memory[:] = np.nan  # Nothing may depend on what the scratch memory held.
    for name in packed_weights.layers:
        packed_weights.pack_weight(weights, name)
    for weight in weights.values():
        weight.grad = torch.ones_like(weight)  # The kernels must add to it.
    return CpuOps(CONFIG, weights, precision, packed_weights)


def assert_close(actual, expected, precision="fp32"):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= TOLERANCE[precision] * max(expected.abs().max(), 1)


def assert_same_with_gradients(actual, expected_function, inputs, ops, name, precision):
    weights = [ops.weights[f"{name}.{kind}"] for kind in ("weight", "bias")] if name else []
    mine = [x.clone().requires_grad_() for x in inputs]
    other = [x.double().requires_grad_() for x in (*inputs, *weights)]
    out, expected = actual(*(x.clone() for x in mine)), expected_function(*other)
    assert_close(out, expected, precision)
    gradient = random(*out.shape, seed=9)
    out.backward(gradient)
    expected.backward(gradient.double())
    for found, reference in zip([x.grad for x in mine] + [w.grad - 1 for w in weights], other, strict=True):
        assert_close(found, reference.grad, precision)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize(("name", "width", "gelu"), [("0.up", 128, False), ("0.down", 320, True)])
def test_linear_matches_torch(precision, count, name, width, gelu):
    ops = make_ops(precision)

    def expected_function(x, weight, bias):
        return functional.linear(functional.gelu(x) if gelu else x, weight, bias)

    inputs = [3 * random(count, width)]
    assert_same_with_gradients(
        lambda x: ops.apply_linear(x, name, gelu), expected_function, inputs, ops, name, precision
    )


@pytest.mark.parametrize("count", COUNTS)
def test_int8_linear_is_close_for_each_token_whatever_its_scale(count):
    ops = make_ops("int8")
    x = random(count, 320) * torch.logspace(-2, 4, count)[:, None]
    x[count // 2] = 0
    expected = functional.linear(functional.gelu(x), ops.weights["0.down.weight"], ops.weights["0.down.bias"])
    for actual, expected_row in zip(ops.apply_linear(x, "0.down", gelu=True), expected, strict=True):
        assert_close(actual, expected_row, "int8")


def test_gelu_is_exact_over_its_whole_range():
    ops = make_ops("fp32")
    ops.weights |= {"0.out.weight": torch.eye(128), "0.out.bias": torch.zeros(128)}
    packed_weights = PackedWeights(CONFIG, "fp32", training=False)
    packed_weights.pack_weight(ops.weights, "0.out")
    x = torch.cat([torch.linspace(-12, 12, 128 * 99), torch.logspace(1, 9, 64), -torch.logspace(1, 9, 64)]).view(
        -1, 128
    )
    actual = CpuOps(CONFIG, ops.weights, "fp32", packed_weights).apply_linear(x, "0.out", gelu=True)
    torch.testing.assert_close(actual, functional.gelu(x.double()).float(), atol=2e-6, rtol=1e-6)


def packed(lengths, queries=None):
    sides = [np.split(np.zeros(n, np.int32), [queries or n]) for n in lengths]
    return PackedBatch([Pair(*pair) for pair in sides], torch.device("cpu"))


def plain_attention(qkv, lengths, head_count, window_radius):
    contexts = []
    for part in qkv.split(lengths):
        near = (torch.arange(len(part))[:, None] - torch.arange(len(part))).abs() <= (window_radius or len(part))
        query, key, value = part.unflatten(1, (3, head_count, -1)).permute(1, 2, 0, 3)
        contexts.append(functional.scaled_dot_product_attention(query, key, value, near).transpose(0, 1).flatten(1))
    return torch.cat(contexts)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@given(lengths=LENGTHS, head_count=st.sampled_from([2, 4]), window_radius=st.none() | st.integers(1, 70))
@example(lengths=[1], head_count=2, window_radius=None)
@example(lengths=[512, 1, 511, 33], head_count=4, window_radius=None)
@example(lengths=[512, 1, 511, 33], head_count=2, window_radius=64)
def test_attention_matches_torch(precision, lengths, head_count, window_radius):
    ops, inputs = make_ops(precision), [random(sum(lengths), 3 * 128)]
    actual = partial(ops.compute_attention, batch=packed(lengths), head_count=head_count, window_radius=window_radius)
    expected_function = partial(plain_attention, lengths=lengths, head_count=head_count, window_radius=window_radius)
    assert_same_with_gradients(actual, expected_function, inputs, ops, None, precision)


@given(lengths=LENGTHS, head_count=st.sampled_from([2, 4]), window_radius=st.none() | st.integers(1, 70))
@example(lengths=[1], head_count=2, window_radius=None)
@example(lengths=[512, 1, 511, 33], head_count=4, window_radius=None)
def test_int8_attention_is_close_and_ignores_the_rest_of_the_batch(lengths, head_count, window_radius):
    ops, batch = make_ops("int8"), packed(lengths, queries=5)
    qkv = random(sum(lengths), 3 * 128) * torch.logspace(-1, 0.2, 128).repeat(3) + random(3 * 128)
    context = ops.compute_attention(qkv, batch, head_count, window_radius)
    assert_close(context, plain_attention(qkv, lengths, head_count, window_radius), "int8")
    assert torch.equal(
        ops.compute_query_attention(qkv, batch, head_count, window_radius), context[batch.query_token_indices]
    )
    assert torch.equal(
        ops.compute_attention(qkv[-lengths[-1] :], packed(lengths[-1:]), head_count, window_radius),
        context[-lengths[-1] :],
    )


@pytest.mark.parametrize("window_radius", [None, 64])
@pytest.mark.parametrize("lengths", [[200, 3], [600, 3]])
def test_attention_in_plain_torch_is_the_same_padded_or_in_blocks(lengths, window_radius):
    qkv = random(sum(lengths), 3 * 128)
    assert_close(
        TorchOps(CONFIG, {}, "fp32").compute_attention(qkv, packed(lengths), 2, window_radius),
        plain_attention(qkv, lengths, 2, window_radius),
    )


@pytest.mark.parametrize("count", [1, 33, 512])
def test_gating_and_rotation_match_torch(count):
    ops, plain, batch = make_ops("fp32"), TorchOps(CONFIG, {}, "fp32"), packed([count, 7])
    assert_same_with_gradients(ops.apply_geglu, plain.apply_geglu, [3 * random(count, 640)], ops, None, "fp32")
    turns = (partial(each.apply_rope, batch=batch, head_count=2, theta=1e4) for each in (ops, plain))
    assert_same_with_gradients(*turns, [random(count + 7, 3 * 128)], ops, None, "fp32")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_attention_survives_scores_that_would_overflow(precision):
    batch = PackedBatch([Pair(np.zeros(20, np.int32), np.zeros(1, np.int32))], torch.device("cpu"))
    qkv = 100 * random(21, 128).repeat(1, 3)  # Each token's own key wins by far.
    expected = functional.scaled_dot_product_attention(*qkv.view(21, 3, 2, 64).permute(1, 2, 0, 3))
    assert_close(make_ops(precision).compute_attention(qkv, batch, 2), expected.transpose(0, 1).flatten(1), precision)


@pytest.mark.parametrize("scale", [0.1, 30])
@given(lengths=LENGTHS)
@example(lengths=[512, 1, 511])
def test_pooling_matches_torch(scale, lengths):
    batch = packed(lengths)
    x, probes = random(sum(lengths), 128), scale * random(len(lengths), 3, 128)
    expected = [
        (p @ tokens.T).softmax(1) @ tokens for p, tokens in zip(probes.double(), x.double().split(lengths), strict=True)
    ]
    torch.testing.assert_close(
        make_ops("fp32").pool_tokens(x, probes, batch), torch.stack(expected).float(), atol=1e-4 * scale, rtol=0
    )


def test_pool_tokens_does_not_pad_short_pairs_to_a_long_one():
    lengths = [600, 3, 5]
    batch, x, probes = packed(lengths), random(sum(lengths), 128), random(len(lengths), 3, 128)
    with mock.patch.object(PackedBatch, "pad_rows", side_effect=AssertionError):
        actual = TorchOps(CONFIG, {}, "fp32").pool_tokens(x, probes, batch)
    torch.testing.assert_close(actual, make_ops("fp32").pool_tokens(x, probes, batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize("count", COUNTS)
def test_norm_matches_torch(count):
    ops = make_ops("fp32")

    def expected_function(x, residual, weight, bias):
        return functional.layer_norm(x + residual, (128,), weight, bias, 1e-12)

    inputs = [random(count, 128) + 5, random(count, 128, seed=1)]
    assert_same_with_gradients(
        lambda x, r: ops.apply_layer_norm(x, r, "norm"), expected_function, inputs, ops, "norm", "fp32"
    )


@pytest.mark.parametrize("compiled", [True, False])
def test_dropout_keeps_the_mean_and_draws_independent_masks_that_the_gradient_follows(compiled):
    ops = make_ops("fp32") if compiled else TorchOps(CONFIG, {}, "fp32")
    pair = Pair(np.zeros(500, np.int32), np.zeros(12, np.int32))
    keys = PackedBatch([pair] * 4, torch.device("cpu"), np.arange(4) * 1_000_003).dropout_keys
    x = torch.ones(2048, 128, requires_grad=True)
    out = ops.apply_dropout(x, 0.1, keys, site=3)
    out.sum().backward()

    assert out.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert out.mean().item() == pytest.approx(1, abs=0.003)
    assert torch.equal(x.grad, out)
    for other in ops.apply_dropout(x, 0.1, keys, site=4), out.roll(1, 0), out.roll(1, 1), out.roll(512, 0):
        assert ((out == 0) & (other == 0)).float().mean().item() == pytest.approx(0.01, abs=0.001)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="AVX2 is for x86")
@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="already held to one processor")
def test_the_kernels_are_right_on_a_processor_with_only_avx2():
    limits = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__], env=os.environ | limits, capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode()
