import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from models import (
    HEADLESS_BERT,
    TINY,
    compute_reference_scores,
    create_pairs,
    edit_json,
    load_reference,
    save_random_model,
)
from transformers import AutoTokenizer

from lcerank.errors import InputError, ModelError
from lcerank.nn.checkpoint import load_checkpoint, read_model_metadata
from lcerank.reranking.reranker import Reranker


@pytest.fixture
def model(tmp_path):
    return save_random_model(tmp_path / "model")


def test_load_raises_on_model_without_head():
    with pytest.raises(ModelError, match="no trained ranking head"):
        Reranker.load(HEADLESS_BERT)


def test_load_checkpoint_raises_without_download_on_mistyped_path(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("unexpected download"))
    for name in "out/modle", "./modle", str(tmp_path / "modle"), "a/b/c":
        with pytest.raises(ModelError, match=r"Model directory .* does not exist"):
            load_checkpoint(name)


def test_resolve_model_directory_raises_on_uncached_model_when_offline(tmp_path):
    script = f"from lcerank.nn.hub import resolve_model_directory; resolve_model_directory({TINY!r})"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "is not in the cache and could not be downloaded" in process.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model_type": "made-up"}, "made-up"),
        ({"model_type": "vit"}, "vit"),
        ({"model_type": "distilbert"}, "lacks the weight distilbert"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
    ],
)
def test_load_checkpoint_names_unsupported_architecture_setting(model, change, name):
    edit_json(model / "config.json", **change)
    with pytest.raises(ModelError, match=name):
        load_checkpoint(model)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_load_checkpoint_raises_on_truncated_file(model, name):
    (model / name).write_bytes((model / name).read_bytes()[:200])
    with pytest.raises(ModelError, match="cannot be"):
        load_checkpoint(model)


def test_load_raises_on_non_finite_weight(model):
    weights = safetensors.torch.load((model / "model.safetensors").read_bytes())
    weights["bert.encoder.layer.0.intermediate.dense.weight"][3, 3] = torch.nan
    safetensors.torch.save_file(weights, model / "model.safetensors")
    with pytest.raises(ModelError, match="not finite"):
        Reranker.load(model, precision="int8", device="cpu")


def test_load_reads_pickled_weights_without_executing_code(model, tmp_path):
    expected = compute_reference_scores(model, create_pairs(4))
    weights = safetensors.torch.load((model / "model.safetensors").read_bytes())
    (model / "model.safetensors").unlink()
    old_names = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w for name, w in weights.items()
    }
    torch.save(old_names, model / "pytorch_model.bin")
    np.testing.assert_allclose(Reranker.load(model, precision="fp32").score(create_pairs(4)), expected, atol=1e-4)

    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save(weights | {"extra": Touch()}, model / "pytorch_model.bin")
    with pytest.raises(ModelError):
        load_checkpoint(model)
    assert not (tmp_path / "ran").exists()


def test_load_reads_sharded_weights(model):
    expected = Reranker.load(model).score(create_pairs(4))
    load_reference(model)[0].save_pretrained(model, max_shard_size="1MB")
    (model / "model.safetensors").unlink(missing_ok=True)
    np.testing.assert_array_equal(Reranker.load(model).score(create_pairs(4)), expected)


def test_score_is_unchanged_when_weight_file_is_overwritten(model):
    reranker = Reranker.load(model)
    before = reranker.score(create_pairs(4))
    with (model / "model.safetensors").open("r+b") as file:
        file.write(bytes((model / "model.safetensors").stat().st_size))
    np.testing.assert_array_equal(reranker.score(create_pairs(4)), before)


def test_score_is_log_odds_of_second_label_for_two_labels(tmp_path):
    model = save_random_model(tmp_path, num_labels=2)
    expected = load_reference(model)[1](create_pairs(4)).detach().diff()[:, 0]
    np.testing.assert_allclose(Reranker.load(model, precision="fp32").score(create_pairs(4)), expected, atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}, {"strip_accents": False}])
def test_tokenizer_equals_transformers_for_normalizer_settings(model, settings):
    edit_json(model / "tokenizer_config.json", **settings)
    text = "Crème brûlée 北京 [SEP] don't \x00 ✓"
    assert load_checkpoint(model).tokenizer.encode(text).ids == AutoTokenizer.from_pretrained(model)(text).input_ids


def test_tokenizer_equals_transformers_with_only_vocab_file():
    text = "Crème brûlée 北京 [SEP] don't"
    assert (
        load_checkpoint(HEADLESS_BERT).tokenizer.encode(text).ids
        == AutoTokenizer.from_pretrained(HEADLESS_BERT)(text).input_ids
    )


def test_load_raises_on_max_length_above_model_limit():
    with pytest.raises(InputError, match="8 to 512"):
        Reranker.load(TINY, max_length=513)


def test_read_model_metadata_needs_no_weights(model):
    expected = load_checkpoint(model).config
    (model / "model.safetensors").unlink()
    assert read_model_metadata(model).config == expected


def test_checkpoint_fingerprint_equals_that_of_release_0_1_0():
    assert load_checkpoint(TINY).fingerprint.startswith("4841d82d01ba")


def test_reranker_fingerprint_describes_loaded_weights_when_files_change(model):
    original, same = Reranker.load(model), Reranker.load(model)
    expected = same.fingerprint
    tensors = safetensors.torch.load((model / "model.safetensors").read_bytes())
    safetensors.torch.save_file(tensors | {"classifier.bias": torch.ones(1)}, model / "model.safetensors")
    assert original.fingerprint == expected != Reranker.load(model).fingerprint
