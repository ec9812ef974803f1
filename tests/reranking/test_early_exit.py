import models
import numpy as np
import pytest
import torch
from models import MINILM, TINY, load_passages, load_reference, save_random_model
from transformers import AutoTokenizer

from lcerank.config.recipe import Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Corpus, Run
from lcerank.errors import ModelError
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.nn.exit_heads import ExitCascade, ExitStage, compute_exit_scores
from lcerank.nn.saving import save_model
from lcerank.reranking.finetuning.dev import Dev
from lcerank.reranking.finetuning.shortcuts import fit_shortcuts
from lcerank.reranking.finetuning.train import train
from lcerank.reranking.reranker import Reranker

QUERY = "How is the mean computed?"
TEXTS = sorted({text for _, text in load_passages()})[:45]


def create_random_head(seed):
    generator = torch.Generator().manual_seed(seed)
    sizes = {"weight": (8, 64), "bias": (8,), "out": (8,), "mean": (64,)}
    return {name: torch.randn(size, generator=generator) for name, size in sizes.items()} | {"spread": torch.ones(64)}


STAGES = [ExitStage(1, 9, create_random_head(1)), ExitStage(3, 4, create_random_head(2))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adaptive")
    starting_directory = save_random_model(directory / "start", num_hidden_layers=5)
    save_model(load_checkpoint(starting_directory), directory / "model", False, ExitCascade(20, STAGES))
    return directory / "model"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_adaptive_rank_equals_cascade_computed_from_transformers_hidden_states(model, device):
    network, tokenizer = load_reference(model)[0], AutoTokenizer.from_pretrained(model)
    query_length = len(tokenizer(QUERY).input_ids)
    with torch.no_grad():
        inputs = tokenizer([QUERY] * 20, TEXTS[:20], padding=True, truncation="only_second", return_tensors="pt")
        outputs = network(**inputs, output_hidden_states=True)
    remaining, exited = list(range(20)), []
    for stage in STAGES:
        scores = compute_exit_scores(stage.head, outputs.hidden_states[stage.layer_count][:, :query_length].mean(1))
        remaining.sort(key=lambda i, scores=scores: -scores[i])
        remaining, exited = remaining[: stage.keep_count], remaining[stage.keep_count :] + exited
    remaining.sort(key=lambda i: -outputs.logits[i, 0])

    hits = Reranker.load(model, precision="fp32", device=device).rank(QUERY, TEXTS[:20], adaptive=True)
    assert [hit.index for hit in hits] == remaining + exited
    assert [hit.score for hit in hits[:4]] == pytest.approx(outputs.logits[remaining, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize(("count", "exact_count"), [(0, 0), (1, 1), (4, 4), (7, 4), (19, 4), (21, 8), (45, 12)])
def test_adaptive_rank_returns_every_candidate_with_exact_scores_first(model, count, exact_count):
    reranker = Reranker.load(model, precision="fp32")
    exact = reranker.score([(QUERY, text) for text in TEXTS[:count]])
    hits = reranker.rank(QUERY, TEXTS[:count], adaptive=True)
    assert sorted(hit.index for hit in hits) == list(range(count))
    assert [abs(hit.score - exact[hit.index]) < 1e-5 for hit in hits] == [rank < exact_count for rank in range(count)]


def test_adaptive_rerank_equals_rank_order(model):
    reranker = Reranker.load(model)
    corpus = Corpus.from_documents({f"{i}": text for i, text in enumerate(TEXTS)})
    run = Run.from_dict({"none": {}, "q": {f"{i}": -i for i in range(30)}})
    reranked = reranker.rerank(run, corpus, {"q": QUERY, "none": ""}, depth=20, adaptive=True).to_dict()["q"]
    expected = [hit.index for hit in reranker.rank(QUERY, TEXTS[:20], adaptive=True)]
    assert list(map(int, reranked)) == expected + list(range(20, 30))


def test_adaptive_rank_is_exact_without_exit_heads():
    reranker = Reranker.load(TINY)
    assert reranker.rank(QUERY, TEXTS, adaptive=True) == reranker.rank(QUERY, TEXTS)


def test_train_removes_exit_heads_and_load_raises_on_missing_exit_file(model, tmp_path):
    train(models.create_groups(), tmp_path / "m", Recipe(model=model, max_groups=2))
    assert Reranker.load(tmp_path / "m").members[0].exits is None
    save_model(load_checkpoint(model), tmp_path / "incomplete", False, ExitCascade(20, STAGES))
    (tmp_path / "incomplete/exits.safetensors").unlink()
    with pytest.raises(ModelError, match=r"exits\.safetensors is missing"):
        Reranker.load(tmp_path / "incomplete")


def fit_and_verify_shortcuts(starting_model, model_directory, query_count):
    """Run `fit_shortcuts`, assert that `Reranker` reproduces each figure of its report, and return the report."""
    groups, indices = models.create_groups(query_count), range(query_count)
    run = Run.from_dict({query: {f"d{j}": 1.0 for j in indices} for query in groups.query_ids})
    queries = dict(zip(groups.query_ids, groups.queries, strict=True))
    dev = Dev(run, groups.corpus, queries, {f"q{i}": {f"d{i}": 1} for i in indices})
    save_model(load_checkpoint(starting_model).with_input_format(max_length=40), model_directory, False)
    before = Reranker.load(model_directory, device="cpu").rerank(run, dev.corpus, queries)

    report = fit_shortcuts(model_directory, groups, dev, Recipe(), runtime=RuntimeConfig(device="cpu"))

    exact, int8 = (Reranker.load(model_directory, precision=precision, device="cpu") for precision in ("auto", "int8"))
    np.testing.assert_allclose(exact.rerank(run, dev.corpus, queries).scores, before.scores, atol=1e-5)
    assert report.exact == pytest.approx(dev.compute_metric(before, Recipe()))
    adaptive_ndcg = dev.compute_metric(exact.rerank(run, dev.corpus, queries, adaptive=True), Recipe())
    assert adaptive_ndcg - report.exact == pytest.approx(report.adaptive["change"], abs=1e-6)
    assert report.adaptive["work"] < 0.9
    int8_ndcg = dev.compute_metric(int8.rerank(run, dev.corpus, queries), Recipe())
    assert int8_ndcg - report.exact == pytest.approx(report.int8["change"], abs=1e-6)
    return report


def test_fit_shortcuts_reports_the_measured_change_of_a_lossy_exit(tmp_path, monkeypatch):
    # No exit of a random model meets the real tolerances.
    for tolerance in "_MAX_MEASURED_LOSS", "_MAX_EXPECTED_LOSS", "_MAX_DROPPED_FRACTION":
        monkeypatch.setattr(f"lcerank.reranking.finetuning.shortcuts.{tolerance}", 1)
    monkeypatch.setattr("lcerank.reranking.finetuning.shortcuts.EXIT_HEAD_PAIRS_PER_DEV_QUERY", 8)
    monkeypatch.setattr("lcerank.reranking.finetuning.exit_heads._STEP_COUNT", 5)

    report = fit_and_verify_shortcuts(save_random_model(tmp_path / "start"), tmp_path / "model", 30)

    assert report.adaptive["dropped"] > 0
    assert abs(report.adaptive["change"]) > 1e-4


@pytest.mark.slow
def test_fit_shortcuts_keeps_the_quality_of_minilm(tmp_path):
    assert fit_and_verify_shortcuts(MINILM, tmp_path / "model", 40).adaptive["change"] > -0.005
