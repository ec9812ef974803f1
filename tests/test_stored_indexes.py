"""Indexes, exit heads and a study of release 0.1.0 give the same results. See stored/make_indexes_and_state.py."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import lcerank
from lcerank.errors import InputError
from lcerank.nn.embedder import Embedder

SAMPLES = Path(__file__).with_name("stored") / "1"
EXPECTED = json.loads((SAMPLES / "retrievers/results.json").read_text())
QUERIES = EXPECTED["queries"]


@pytest.fixture(autouse=True)
def later_release(tmp_path, monkeypatch):
    """Run as a later release with an empty cache, in a directory where the stored model name is a relative path."""
    for name in "retrievers", "samples":
        shutil.copytree(SAMPLES / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path / "cache"))
    for name, module in list(sys.modules.items()):
        if name.startswith("lcerank") and "__version__" in vars(module):
            monkeypatch.setattr(module, "__version__", "99.0.0")


@pytest.fixture
def encoded_texts(monkeypatch):
    texts, encode = [], Embedder.encode
    monkeypatch.setattr(
        Embedder, "encode", lambda self, batch, prefix: texts.extend(batch) or encode(self, batch, prefix)
    )
    return texts


def assert_stored_results(retriever, name, tolerance=1e-5):
    results = retriever.search(QUERIES, 5).to_dict()
    for query_id, expected in EXPECTED["results"][name].items():
        assert list(results[query_id]) == list(expected)
        assert results[query_id] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("name", EXPECTED["results"])
def test_open_index_returns_stored_results_in_later_release(name):
    assert_stored_results(lcerank.open_index(f"retrievers/{name}")[0], name)


@pytest.mark.parametrize("adaptive", [True, False])
def test_rank_returns_stored_ranking_with_stored_exit_heads(adaptive):
    expected = json.loads((SAMPLES / "exits/results.json").read_text())
    reranker = lcerank.Reranker.load(SAMPLES / "exits/model", precision="fp32")

    hits = reranker.rank(expected["query"], expected["documents"], adaptive=adaptive)

    indices, scores = zip(*expected["adaptive" if adaptive else "full"], strict=True)
    assert expected["adaptive"] != expected["full"]
    assert [hit.index for hit in hits] == list(indices)
    assert [hit.score for hit in hits] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("name", ["dense-exact", "dense-faiss", "hybrid"])
@pytest.mark.parametrize("overrides", [{}, {"dense_precision": "bf16"}, {"query_prefix": "which "}])
def test_open_index_encodes_only_sample_rows_in_later_release(name, overrides, encoded_texts):
    _, corpus = lcerank.open_index(f"retrievers/{name}", **overrides)

    assert len(encoded_texts) <= 8 < len(corpus)


def test_open_index_reuses_vectors_when_model_directory_was_moved(encoded_texts):
    Path("samples/embedder").rename("moved")

    retriever, _ = lcerank.open_index("retrievers/dense-exact", dense_model="moved", dense_precision="fp32")

    assert len(encoded_texts) <= 8
    assert_stored_results(retriever, "dense-exact")


def perturb_weights(model_directory):
    weights = load_file(model_directory / "model.safetensors")
    weights["bert.encoder.layer.0.output.dense.weight"] = weights["bert.encoder.layer.0.output.dense.weight"] * 1.02
    save_file(weights, model_directory / "model.safetensors")


def reduce_max_length(model_directory):
    (model_directory / "sentence_bert_config.json").write_text('{"max_seq_length": 24}')


def change_pooling(model_directory):
    (model_directory / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')


@pytest.mark.parametrize("change_model", [perturb_weights, reduce_max_length, change_pooling])
def test_open_index_raises_when_model_changed_and_suggested_flag_encodes_again(change_model, encoded_texts):
    change_model(Path("samples/embedder"))

    with pytest.raises(InputError, match=r"does not produce the vectors.*--dense-model samples/embedder"):
        lcerank.open_index("retrievers/dense-exact")
    _, corpus = lcerank.open_index("retrievers/dense-exact", dense_model="samples/embedder", dense_precision="fp32")

    assert len(encoded_texts) >= len(corpus)


def test_open_index_encodes_corpus_when_document_prefix_is_overridden(encoded_texts):
    _, corpus = lcerank.open_index("retrievers/dense-exact", document_prefix="the ")

    assert len(encoded_texts) == len(corpus)


def test_study_reuses_stored_models_and_scores_in_later_release():
    shutil.copytree(SAMPLES / "training/start", "start")
    output_directory = Path(shutil.copytree(SAMPLES / "finished-study/study", "study"))
    expected = json.loads((output_directory / "report.json").read_text())
    expected_files = {path: path.read_bytes() for path in output_directory.glob("*/*/*")}

    study = lcerank.study(output="study", **json.loads((SAMPLES / "finished-study/keywords.json").read_text()))

    assert {path: path.read_bytes() for path in output_directory.glob("*/*/*")} == expected_files
    assert study.models == expected["models"]
    assert len(list(Path().glob("edited-*-study/report.md"))) == 1
