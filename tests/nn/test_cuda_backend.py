"""Each fast path of the CUDA backend against the plain PyTorch backend in float32."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from models import save_random_model
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from lcerank.nn.architectures.registry import create_encoder
from lcerank.nn.backends.cuda import backend as cuda_backend
from lcerank.nn.backends.cuda.graphs import pad_batch
from lcerank.nn.backends.cuda.ops import FlashAttentionOps
from lcerank.nn.backends.pytorch.backend import TorchBackend
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.batch import PackedBatch, Pair
from lcerank.nn.checkpoint import load_checkpoint

CPU = torch.device("cpu")
MODERNBERT = {"model_type": "modernbert", "local_attention": 48, "global_attn_every_n_layers": 2}
MODELS = {
    "bert": {"hidden_size": 192, "num_attention_heads": 3},
    "roberta": {"model_type": "roberta"},
    "modernbert-mean": MODERNBERT | {"classifier_pooling": "mean"},
    "modernbert-cls": MODERNBERT | {"classifier_pooling": "cls", "hidden_size": 96},
}
# The first two share a bucket, so the second replays the graph of the first.
BATCH_LENGTHS = [[40, 3, 200, 65, 129], [300, 64, 2, 70], [512, 17]]


def create_pairs(lengths, seed=0):
    rng = np.random.default_rng([seed, *lengths])
    return [Pair(*np.split(rng.integers(5, 300, length, dtype=np.int32), [1 + length // 8])) for length in lengths]


def compute_relative_error(actual, expected):
    return ((actual.detach().cpu().double() - expected.detach().cpu()).norm() / expected.detach().norm()).item()


@pytest.fixture(scope="module")
def create_checkpoint(tmp_path_factory):
    return lambda name: load_checkpoint(save_random_model(tmp_path_factory.mktemp(name), **MODELS[name]))


@pytest.fixture(autouse=True)
def enable_experimental_paths(monkeypatch):
    monkeypatch.setenv(cuda_backend.EXPERIMENTAL_VARIABLE, "1")


@pytest.fixture(params=["default", "triton+graphs", "triton", "graphs"])
def features(request, monkeypatch):
    if request.param == "default":
        monkeypatch.delenv(cuda_backend.EXPERIMENTAL_VARIABLE)
    if "triton" not in request.param:
        monkeypatch.setattr(cuda_backend, "can_run_triton", lambda: False)
    elif not cuda_backend.can_run_triton():
        pytest.skip("Triton cannot build its extension")
    if "graphs" not in request.param:
        monkeypatch.setattr(cuda_backend, "_MAX_INFERENCE_GRAPH_WORK", 0)
        monkeypatch.setattr(cuda_backend, "_MAX_TRAINING_GRAPH_WORK", 0)
    return request.param


@given(lengths=st.lists(st.integers(1, 512), min_size=1, max_size=70), max_length=st.sampled_from([8, 512]))
@example(lengths=[512] * 63, max_length=512)
def test_pad_batch_appends_valid_pairs_up_to_a_bucket(lengths, max_length):
    batch = PackedBatch(create_pairs(lengths), CPU, np.arange(len(lengths)))
    padded = pad_batch(batch, max_length)
    extra_lengths, token_count = padded.lengths[len(lengths) :], int(padded.offsets[-1])

    assert torch.equal(padded.inputs[:, : sum(lengths)], batch.inputs)
    assert 1 <= extra_lengths.min() <= extra_lengths.max() <= max_length
    assert len(padded.lengths).bit_count() == 1
    assert token_count % 128 == 0
    assert token_count // (token_count & -token_count) < 16
    assert token_count <= 1.125 * (sum(lengths) + len(extra_lengths)) + 128


@pytest.mark.parametrize("window_radius", [None, 8])
def test_compute_attention_dispatches_to_flash_attention_on_meta_device(window_radius):
    calls = {}

    class CallRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls[operator.overloadpacket.__name__] = kwargs
            return operator(*args, **kwargs)

    qkv = torch.empty(50, 3 * 64, dtype=torch.float16, device="meta", requires_grad=True)
    with CallRecorder():
        batch = PackedBatch(create_pairs([20, 30]), qkv.device)
        context = FlashAttentionOps(None, {}, "fp16").compute_attention(qkv, batch, 2, window_radius)
        context.backward(torch.empty_like(context))

    windows = {name: options.get("window_size_left") for name, options in calls.items() if "attention" in name}
    assert windows == dict.fromkeys(["_flash_attention_forward", "_flash_attention_backward"], window_radius)
    assert (context.shape, qkv.grad.shape) == ((50, 64), qkv.shape)


def compute_reference_attention(query, key, value, query_offsets, max_queries, batch, radius):
    """A substitute for FlashAttention on the CPU."""
    rows, columns = torch.arange(len(query)), torch.arange(len(key))
    pair_indices = (
        torch.searchsorted(o.long(), i, right=True) for o, i in [(query_offsets, rows), (batch.device_offsets, columns)]
    )
    mask = (next(pair_indices)[:, None] == next(pair_indices)) & (
        (rows[:, None] - columns).abs() <= (radius or len(key))
    )
    context = functional.scaled_dot_product_attention(*(x.transpose(0, 1).float() for x in (query, key, value)), mask)
    return context.transpose(0, 1).flatten(1).to(query.dtype)


@pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="Triton compiles for a GPU")
@pytest.mark.filterwarnings("ignore:invalid value")  # Masked rows divide 0 by 0, and are not stored.
@pytest.mark.parametrize("model", ["bert", "modernbert-mean"])
def test_interpreted_triton_kernels_match_cpu_backend(create_checkpoint, model, monkeypatch):
    pytest.importorskip("triton")
    from lcerank.nn.backends.cuda.triton_ops import TritonOps

    checkpoint, pairs, results = create_checkpoint(model), create_pairs([70, 3]), []
    interpreted = TorchBackend(checkpoint.config, CPU, "fp16", 1)
    interpreted._bind_ops = lambda weights: TritonOps(checkpoint.config, weights, "fp16", max_graph_tokens=0)
    monkeypatch.setattr("lcerank.nn.backends.cuda.ops._run_flash_attention", compute_reference_attention)
    monkeypatch.setattr(torch, "addmm", lambda _, a, b, out_dtype, out: out.add_(a.to(out_dtype) @ b.to(out_dtype)))
    for backend in interpreted, select_backend(checkpoint.config, "cpu", "fp32", 1):
        optimizer = backend.create_optimizer(checkpoint.weights, 0.0)
        dropout_scores = create_encoder(optimizer.replica_ops[0]).score_batch(
            PackedBatch(pairs, CPU, np.array([5, 2**32 - 1]))
        )
        dropout_scores.backward(torch.tensor([1.0, -2.0]))
        results.append({name: weight.grad for name, weight in optimizer.replicas[0].items() if name != "last.key.bias"})
        results[-1]["scores"] = backend.score_pairs(backend.create_encoder(checkpoint.weights), pairs)

    errors = {name: compute_relative_error(results[0][name], expected) for name, expected in results[1].items()}
    assert all(error < 0.02 for error in errors.values()), errors


@pytest.mark.cuda
@pytest.mark.parametrize("model", MODELS)
def test_scores_match_reference(create_checkpoint, model, features):
    checkpoint = create_checkpoint(model)
    backend, reference = select_backend(checkpoint.config, "cuda"), TorchBackend(checkpoint.config, CPU, "fp32", 1)
    encoder, reference_encoder = (each.create_encoder(checkpoint.weights) for each in (backend, reference))
    batches = [create_pairs(lengths) for lengths in BATCH_LENGTHS]

    actual = torch.cat([backend.score_pairs(encoder, pairs) for pairs in batches])
    expected = torch.cat([reference.score_pairs(reference_encoder, pairs) for pairs in batches])

    assert expected.std() > 0.05
    torch.testing.assert_close(actual.cpu(), expected, atol=0.01, rtol=0)
    if "graphs" in features:
        assert len(encoder.ops._graphs._recordings) == 2


@pytest.mark.cuda
@pytest.mark.parametrize(("model", "precision"), [*((model, "fp16") for model in MODELS), ("bert", "bf16")])
def test_gradients_match_reference_when_backward_passes_are_deferred(create_checkpoint, model, precision, features):
    checkpoint, gradients = create_checkpoint(model), []
    for backend in (
        select_backend(checkpoint.config, "cuda", precision),
        TorchBackend(checkpoint.config, CPU, "fp32", 1),
    ):
        optimizer = backend.create_optimizer(checkpoint.weights, 0.0)
        encoder = create_encoder(optimizer.replica_ops[0])
        # The first pass is eager, so its autograd graph is alive while the others are captured.
        outputs = [encoder._run_all_stages(PackedBatch(create_pairs([9, 30]), backend.device))]
        outputs += [
            encoder.score_batch(PackedBatch(create_pairs(lengths), backend.device)) for lengths in BATCH_LENGTHS
        ]
        for scores in reversed(outputs):
            scores.backward(torch.linspace(-1, 2, len(scores), device=backend.device))
        gradients.append({name: weight.grad for name, weight in optimizer.replicas[0].items()})

    actual, expected = gradients
    expected.pop("last.key.bias", None)  # Its exact gradient is zero.
    errors = {name: compute_relative_error(actual[name], gradient) for name, gradient in expected.items()}
    assert all(error < (0.02 if precision == "fp16" else 0.15) for error in errors.values()), errors


@pytest.mark.cuda
def test_dropout_matches_cpu_kernels_when_a_graph_is_replayed_with_new_seeds(create_checkpoint):
    checkpoint, results = create_checkpoint("bert"), []
    for device, precision in ("cuda", "fp16"), ("cpu", "fp32"):
        backend = select_backend(checkpoint.config, device, precision, 1, training=True)
        optimizer = backend.create_optimizer(checkpoint.weights, 0.0)
        encoder, outputs = create_encoder(optimizer.replica_ops[0]), []
        for seed in 1, 2**31:
            outputs.append(
                encoder.score_batch(PackedBatch(create_pairs([40, 90, 7]), backend.device, seed * np.arange(1, 4)))
            )
            outputs[-1].sum().backward()
        results.append((torch.stack(outputs).detach().cpu(), optimizer.replicas[0]["0.up.weight"].grad))

    (scores, gradient), (expected_scores, expected_gradient) = results
    assert (expected_scores[0] - expected_scores[1]).abs().max() > 0.1
    torch.testing.assert_close(scores, expected_scores, atol=0.01, rtol=0)
    assert compute_relative_error(gradient, expected_gradient) < 0.02


@pytest.mark.cuda
def test_optimizer_matches_torch_adamw_and_exchanges_state_with_it(create_checkpoint):
    checkpoint = create_checkpoint("bert")
    backend = select_backend(checkpoint.config, "cuda", training=True)
    reference_backend = TorchBackend(checkpoint.config, backend.device, "bf16", 1)
    fused, reference, resumed = (
        each.create_optimizer(checkpoint.weights, 0.1, word_rate=3.0) for each in (backend, reference_backend, backend)
    )

    def run_step(optimizer, seed, scale):
        generator = torch.Generator("cuda").manual_seed(seed)
        for weight in optimizer.replicas[0].values():
            weight.grad.add_(scale * torch.randn(weight.shape, generator=generator, device="cuda"))
        optimizer.step(1e-2, np.arange(3, dtype=np.int32))

    for optimizer in fused, reference:
        run_step(optimizer, seed=0, scale=1.0)  # Clipped.
        run_step(optimizer, seed=1, scale=1e-4)  # Not clipped.
    resumed.load_state_dict(reference.state_dict())
    for optimizer in fused, reference, resumed:
        run_step(optimizer, seed=2, scale=1e-4)

    assert type(fused) is not type(reference)
    for optimizer in fused, resumed:
        torch.testing.assert_close(optimizer.state_dict(), reference.state_dict(), check_device=False)
        x, weights = torch.randn(4, 192, device="cuda").bfloat16(), optimizer.weights
        expected = functional.linear(x, weights["0.up.weight"].bfloat16(), weights["0.up.bias"].bfloat16())
        assert torch.equal(optimizer.inference_ops.apply_linear(x, "0.up"), expected)


@pytest.mark.cuda
def test_score_pairs_is_thread_safe_across_streams_and_captures(create_checkpoint):
    checkpoint = create_checkpoint("bert")
    backend = select_backend(checkpoint.config, "cuda")
    encoder, serial_encoder = (backend.create_encoder(checkpoint.weights) for _ in range(2))
    calls = [create_pairs([30 + 40 * (seed % 12), 20], seed) for seed in range(96)]

    def score(index):
        with torch.cuda.stream(torch.cuda.Stream() if index % 2 else None):
            return backend.score_pairs(encoder, calls[index]).cpu()

    with ThreadPoolExecutor(6) as pool:
        actual = torch.cat(list(pool.map(score, range(len(calls)))))

    assert torch.equal(actual, torch.cat([backend.score_pairs(serial_encoder, pairs) for pairs in calls]).cpu())
