import shutil

import models
import numpy as np
import pytest
import torch
from models import (
    MODERNBERT,
    compute_reference_scores,
    create_pairs,
    edit_json,
    load_passages,
    load_reference,
    save_random_model,
)
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from lcerank import Recipe, Reranker, train
from lcerank.errors import ModelError
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.batch import PackedBatch
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.nn.saving import save_model
from lcerank.nn.tokenization import PairTokenizer
from lcerank.training.replicas import ModelReplicas

LONG_TEXT = " ".join(text for _, text in load_passages())
TEXTS = [*create_pairs(4), ("long", LONG_TEXT), ("  Crème   brûlée?", " 北京\n[sep] ")]
BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def save_modernbert(directory, **settings):
    """Save a model with global, local, local and global layers, and a local window radius of 10 tokens."""
    return save_random_model(directory, "modernbert", **{"num_hidden_layers": 4, "local_attention": 20} | settings)


@pytest.fixture(scope="module")
def plain_model(tmp_path_factory):
    return save_modernbert(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def modular_model(tmp_path_factory):
    """A model in the format in which sentence-transformers saves the Ettin rerankers, and its scores."""
    directory = tmp_path_factory.mktemp("modular")
    base_model = modules.Transformer(
        str(save_modernbert(directory / "body", model_class=AutoModel)), max_seq_length=100
    )
    norm = modules.LayerNorm(64)
    for weight in norm.parameters():
        weight.data += torch.randn(64, generator=torch.Generator().manual_seed(0))
    dense = modules.Dense(64, 64, bias=False, activation_function=torch.nn.GELU())
    classifier = modules.Dense(64, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    module_list = [base_model, modules.Pooling(64, "cls"), dense, norm, classifier]
    reranker = CrossEncoder(modules=module_list, activation_fn=torch.nn.Identity(), device="cpu")
    reranker.save(str(directory / "model"), create_model_card=False)
    return directory / "model", reranker.predict(TEXTS)


def compute_scores_and_gradients(checkpoint, texts, device="cpu", seeds=None):
    """Return the scores of `texts`, and the gradients of their weighted sum by checkpoint name."""
    backend = select_backend(checkpoint.config, device, "fp32", 1, training=True)
    (encoder,) = ModelReplicas(checkpoint.weights, backend, examples_per_step=2, weight_decay=0.0).encoders
    scores = encoder.score_batch(
        PackedBatch(PairTokenizer(checkpoint).encode_pairs(texts), backend.device, seeds)
    ).cpu()
    (scores @ torch.linspace(-1, 1, len(texts))).backward()
    return scores.detach(), {
        checkpoint.config.get_checkpoint_names(name)[0]: weight.grad.cpu()
        for name, weight in encoder.ops.weights.items()
    }


def assert_matches_transformers(model, texts, device="cpu", gradient_tolerance=1e-4):
    network, compute_logits = load_reference(model)
    expected = compute_logits(texts)[:, 0]
    (expected @ torch.linspace(-1, 1, len(texts))).backward()
    scores, gradients = compute_scores_and_gradients(load_checkpoint(model), texts, device)
    torch.testing.assert_close(scores, expected.detach(), atol=1e-4, rtol=0)
    expected_gradients = {name: weight.grad for name, weight in network.named_parameters()}
    assert max(gradient.abs().max() for gradient in expected_gradients.values()) > 0.05
    torch.testing.assert_close(gradients, expected_gradients, atol=gradient_tolerance, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [{"num_hidden_layers": 3}, {"classifier_pooling": "mean", **BIASES}, {"hidden_size": 24, "num_hidden_layers": 2}],
    ids=["first token", "mean, with biases", "plain torch"],
)
def test_scores_and_gradients_equal_transformers_beyond_local_window(tmp_path, settings, device):
    assert_matches_transformers(save_modernbert(tmp_path, **settings), TEXTS[2:], device)


@pytest.mark.slow
@pytest.mark.parametrize("hidden_size", [64, 24], ids=["kernels", "plain torch"])
def test_scores_and_gradients_equal_transformers_for_long_context(tmp_path, hidden_size):
    model = save_modernbert(tmp_path, hidden_size=hidden_size, local_attention=128, classifier_pooling="mean")
    edit_json(model / "tokenizer_config.json", model_max_length=2100)
    assert_matches_transformers(model, [("long", LONG_TEXT), *create_pairs(1)])


@pytest.mark.slow
def test_scores_and_gradients_equal_transformers_for_pretrained_model(tmp_path):
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(MODERNBERT, num_labels=1).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(MODERNBERT, model_max_length=160).save_pretrained(tmp_path)
    # Its outliers magnify rounding: four of the 138 gradients differ by up to 2.6e-4.
    assert_matches_transformers(tmp_path, [("long", LONG_TEXT), ("short", "A short text.")], gradient_tolerance=5e-4)


def test_gradient_checkpointing_preserves_gradients_with_dropout(tmp_path, monkeypatch):
    rates = dict.fromkeys(["embedding_dropout", "attention_dropout", "mlp_dropout", "classifier_dropout"], 0.2)
    checkpoint, seeds = load_checkpoint(save_modernbert(tmp_path, **rates)), np.array([5, 77777])
    without_checkpointing = compute_scores_and_gradients(checkpoint, create_pairs(2), seeds=seeds)
    monkeypatch.setattr("lcerank.nn.architectures.modernbert._GRADIENT_CHECKPOINTING_LENGTH", 8)
    torch.testing.assert_close(
        compute_scores_and_gradients(checkpoint, create_pairs(2), seeds=seeds), without_checkpointing
    )
    assert (without_checkpointing[0] - compute_scores_and_gradients(checkpoint, create_pairs(2))[0]).abs().min() > 1e-3


@pytest.mark.parametrize("device", DEVICES)
def test_score_is_close_to_transformers_at_lower_precision(plain_model, device):
    expected = compute_reference_scores(plain_model, TEXTS)
    for precision in "bf16", "fp16", *["int8"] * (device == "cpu"):
        np.testing.assert_allclose(
            Reranker.load(plain_model, precision=precision, device=device).score(TEXTS), expected, atol=0.15
        )


def test_load_reads_legacy_config_keys(plain_model, tmp_path):
    model = shutil.copytree(plain_model, tmp_path / "old")
    legacy_settings = {"global_attn_every_n_layers": 2, "global_rope_theta": 300.0, "local_rope_theta": 20.0}
    edit_json(model / "config.json", "layer_types", "rope_parameters", **legacy_settings)
    scores = Reranker.load(model, precision="fp32").score(TEXTS)
    np.testing.assert_allclose(scores, compute_reference_scores(model, TEXTS), atol=1e-4)
    assert abs(scores - Reranker.load(plain_model, precision="fp32").score(TEXTS)).max() > 0.01


def test_hidden_states_and_run_layer_on_query_tokens_equal_transformers(plain_model):
    checkpoint = load_checkpoint(plain_model, per_token_output=True)
    encoder = select_backend(checkpoint.config, "cpu", "fp32", 1).create_encoder(checkpoint.weights)
    batch = PackedBatch(PairTokenizer(checkpoint).encode_pairs(TEXTS[:1]), torch.device("cpu"))
    with torch.no_grad():
        expected = AutoModel.from_pretrained(plain_model)(batch.token_ids[None], output_hidden_states=True)
    torch.testing.assert_close(encoder.compute_hidden_states(batch), expected.last_hidden_state[0], atol=1e-4, rtol=0)
    query_states = encoder.run_layer_on_query_tokens(
        encoder.run_layers(encoder.embed_tokens(batch), batch, 0, 1), batch, 1
    )
    torch.testing.assert_close(query_states, expected.hidden_states[2][0, batch.query_token_indices], atol=1e-4, rtol=0)


def test_modular_head_equals_sentence_transformers_before_and_after_saving(modular_model, tmp_path):
    model, expected = modular_model
    np.testing.assert_allclose(Reranker.load(model, precision="fp32").score(TEXTS), expected, atol=1e-4)
    save_model(load_checkpoint(model), tmp_path / "saved", overwrite=False)
    np.testing.assert_allclose(compute_reference_scores(tmp_path / "saved", TEXTS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("1_Pooling", {"pooling_mode": "max"}),
        ("2_Dense", {"activation_function": "torch.nn.modules.activation.Tanh"}),
        ("2_Dense", {"activation_function": "their_package.GELU"}),
        ("2_Dense", {"use_residual": True}),
        (".", {"norm_eps": 1e-3}),
    ],
)
def test_load_checkpoint_names_unsupported_head_modules(modular_model, tmp_path, file, change):
    model = shutil.copytree(modular_model[0], tmp_path / "model")
    edit_json(model / file / "config.json", **change)
    with pytest.raises(ModelError, match="Pooling, Dense, LayerNorm, Dense after a modernbert"):
        load_checkpoint(model)


def test_headless_encoder_raises_on_load_and_trains_into_cross_encoder(modular_model, tmp_path):
    base_model = modular_model[0].parent / "body"
    with pytest.raises(ModelError, match="no trained ranking head"):
        Reranker.load(base_model)
    train(
        models.create_groups(),
        tmp_path / "m",
        Recipe(model=base_model, max_groups=4, learning_rate=1e-3, max_length=64),
    )
    scores = Reranker.load(tmp_path / "m", precision="fp32").score(TEXTS)
    np.testing.assert_allclose(CrossEncoder(str(tmp_path / "m")).predict(TEXTS), scores, atol=1e-4)
    assert np.ptp(scores) > 0.01
