import json

import numpy as np
import pytest
from models import HEADLESS_BERT, TINY, create_pairs, load_passages, save_random_model
from transformers import AutoTokenizer

from lcerank import Reranker, export
from lcerank.cli import main
from lcerank.errors import ModelError

onnxruntime = pytest.importorskip("onnxruntime")

PAIRS = [*create_pairs(5), ("long", " ".join(text for _, text in load_passages()))]


def assert_export_matches_model(export_directory, model):
    """Check the export against `model`, using only the files in `export_directory`."""
    session, tokenizer = (
        onnxruntime.InferenceSession(export_directory / "model.onnx"),
        AutoTokenizer.from_pretrained(export_directory),
    )
    expected = Reranker.load(model, precision="fp32").score(PAIRS)
    for batch_slice in slice(None), slice(1), slice(1, 3):
        queries, documents = map(list, zip(*PAIRS[batch_slice], strict=True))
        inputs = tokenizer(queries, documents, padding=True, truncation="only_second", return_tensors="np")
        (logits,) = session.run(
            None, {model_input.name: inputs[model_input.name] for model_input in session.get_inputs()}
        )
        np.testing.assert_allclose(logits[:, 0], expected[batch_slice], atol=1e-4)


def test_export_command_matches_reranker_at_any_batch_size_and_length(tmp_path, capsys):
    model = save_random_model(tmp_path / "model", num_hidden_layers=1)
    main(["export", str(model), "-o", str(tmp_path / "onnx")])
    assert "logits are within" in capsys.readouterr().err
    assert_export_matches_model(tmp_path / "onnx", model)
    assert json.loads((tmp_path / "onnx/lcerank.json").read_text())["layout"]["max_length"] == 512
    assert not list((tmp_path / "onnx").glob("*.safetensors"))
    assert b"site-packages" not in (tmp_path / "onnx/model.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("modernbert", {"local_attention": 20, "classifier_pooling": "mean"}),
        ("xlm-roberta", {}),
        ("deberta-v2", {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 64}),
    ],
)
def test_export_supports_other_architectures(tmp_path, model_type, settings):
    model = save_random_model(tmp_path / "model", model_type, num_hidden_layers=2, **settings)
    assert export(model, tmp_path / "onnx") < 1e-4
    assert_export_matches_model(tmp_path / "onnx", model)


@pytest.mark.slow
def test_export_raises_and_writes_nothing_when_scores_differ(tmp_path, monkeypatch):
    original_run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *arguments: [original_run(*arguments)[0] + 0.1])
    with pytest.raises(ModelError, match=r"differ from lcerank's by 0\.1, so nothing was written"):
        export(TINY, tmp_path / "onnx")
    assert not list(tmp_path.iterdir())


def test_export_raises_on_model_without_head(tmp_path):
    with pytest.raises(ModelError, match="no trained ranking head"):
        export(HEADLESS_BERT, tmp_path / "onnx")
