import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import MINILM, TINY, compute_reference_scores, create_pairs, load_passages, save_random_model
from scipy.stats import kendalltau
from transformers import AutoTokenizer

from lcerank.data import Corpus, Run, read_qrels, read_queries
from lcerank.errors import InputError, ModelError
from lcerank.evaluation import evaluate
from lcerank.reranking.reranker import Reranker

LONG_TEXT = " ".join(text for _, text in load_passages())


@pytest.fixture(scope="module")
def tiny_reranker():
    return Reranker.load(TINY, precision="fp32", device="cpu")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "sizes", [{}, {"hidden_size": 52}, {"num_hidden_layers": 1}], ids=["default", "unaligned", "one layer"]
)
def test_score_equals_transformers_for_any_bert_size(tmp_path, sizes, device):
    model, texts = save_random_model(tmp_path, **sizes), [*create_pairs(11), ("long", LONG_TEXT)]
    expected = compute_reference_scores(model, texts)
    for precision, tolerance in ("fp32", 1e-4), ("bf16", 0.1), ("fp16", 0.02):
        scores = Reranker.load(model, precision=precision, device=device).score(texts)
        np.testing.assert_allclose(scores, expected, atol=tolerance)


@pytest.mark.parametrize("model", [TINY, MINILM])
def test_score_equals_transformers_for_pretrained_models(model):
    texts = [*create_pairs(12), ("long", LONG_TEXT), ("", "no query"), ("Crème brûlée 北京", "[sep] ✓")]
    scores = Reranker.load(model, precision="fp32").score(texts)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, compute_reference_scores(model, texts), atol=1e-4)


def test_score_preserves_order_at_lower_precision():
    texts = [(load_passages()[3][0], text) for _, text in load_passages()[:60]]
    exact = Reranker.load(MINILM, precision="fp32", device="cpu").score(texts)
    for precision, min_tau in ("bf16", 0.98), ("int8", 0.95):
        scores = Reranker.load(MINILM, precision=precision, device="cpu").score(texts)
        assert 0 < abs(scores - exact).max() < 0.5
        assert kendalltau(scores, exact).statistic > min_tau


def test_score_matches_fp32_with_amx_matmul(monkeypatch, tiny_reranker):
    monkeypatch.setattr("lcerank.nn.backends.cpu.ops._BF16_IN_TORCH", True)
    scores = Reranker.load(TINY, precision="bf16", device="cpu").score(create_pairs(20))
    np.testing.assert_allclose(scores, tiny_reranker.score(create_pairs(20)), atol=0.2)


def test_auto_precision_never_selects_int8():
    assert Reranker.load(TINY).precision in ("fp32", "bf16", "fp16")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_score_is_independent_of_other_pairs_in_batch(precision):
    reranker = Reranker.load(TINY, precision=precision, device="cpu")
    texts = [*create_pairs(30), ("long", LONG_TEXT)] * 10  # Several chunks.
    individual_scores = [reranker.score([pair])[0] for pair in texts[:31]]
    np.testing.assert_allclose(reranker.score(texts), individual_scores * 10, atol=2e-5)


def test_rank_sorts_by_descending_score_with_ties_in_input_order(tiny_reranker):
    documents = ["Bananas are yellow.", "Paris is the capital of France.", "Bananas are yellow.", ""]
    hits = tiny_reranker.rank("What is the capital of France?", documents)
    order = [hit.index for hit in hits]
    assert order[0] == 1
    assert order.index(0) + 1 == order.index(2)
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
    assert hits[0].score > 1  # A logit, which cannot saturate.
    assert tiny_reranker.rank("What is the capital of France?", documents, top_k=2) == hits[:2]
    assert tiny_reranker.rank("anything", []) == []


def test_rank_accepts_document_as_field_mapping(tiny_reranker):
    assert tiny_reranker.rank("q", [{"text": "body", "title": "Head", "id": "7"}]) == tiny_reranker.rank(
        "q", ["Head body"]
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda r: r.rank("q", "text"),
        lambda r: r.rank("q", [None]),
        lambda r: r.score(["ab"]),
        lambda r: r.score([{"query": "q", "text": "d"}]),
        lambda r: r.rank("q", [{"a": ""}]),
    ],
)
def test_rank_and_score_raise_on_malformed_arguments(tiny_reranker, call):
    with pytest.raises(InputError):
        call(tiny_reranker)


@given(query=st.text(st.characters()), document=st.text(st.characters()))
def test_score_is_finite_for_any_text(tiny_reranker, query, document):
    assert np.isfinite(tiny_reranker.score([(query, document), (query, ""), ("", "\ud83d")])).all()


def test_encode_pairs_truncates_document_and_caps_long_query_uniformly(tiny_reranker):
    short, long, untruncated = tiny_reranker.members[0].pair_tokenizer.encode_pairs(
        [(LONG_TEXT, "short"), (LONG_TEXT, LONG_TEXT), ("word " * 200, LONG_TEXT)]
    )
    assert len(short.query) == len(long.query) == 256
    assert len(untruncated.query) == 202
    assert len(long) == len(untruncated) == 512


@pytest.mark.parametrize(
    "text", [LONG_TEXT, " " * 20_000 + LONG_TEXT, ("x" * 150 + " ") * 700, "北京" * 9_000], ids=range(4)
)
def test_encode_pairs_equals_transformers_on_long_document(tiny_reranker, text):
    (pair,) = tiny_reranker.members[0].pair_tokenizer.encode_pairs([("q", text)])
    expected = AutoTokenizer.from_pretrained(TINY)("q", text, truncation="only_second").input_ids
    assert [*pair.query, *pair.document] == expected


def test_score_memory_is_bounded_for_large_calls():
    reranker = Reranker.load(TINY, device="cpu", threads=2, max_length=128)

    def measure_peak_memory(count):
        texts = [("query", LONG_TEXT[:2000])] * count
        tracemalloc.start()
        reranker.score(texts)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_memory(600)
    assert (
        measure_peak_memory(6000) < measure_peak_memory(600) + 5400 * 128
    )  # A quarter of what the extra pairs' tokens alone would take.


def test_rank_raises_on_non_finite_score():
    reranker = Reranker.load(TINY)
    reranker.members[0].encoder.ops.weights["classifier.bias"][:] = torch.inf
    with pytest.raises(ModelError, match="not finite"):
        reranker.rank("q", ["d"])


def test_score_from_concurrent_threads_equals_sequential(tiny_reranker):
    calls = [create_pairs(40)[start::8] for start in range(8)] * 4
    with ThreadPoolExecutor(8) as pool:
        concurrent_scores = list(pool.map(tiny_reranker.score, calls))
    np.testing.assert_array_equal(concurrent_scores, [tiny_reranker.score(call) for call in calls])


def test_rank_leaves_global_torch_settings_unchanged():
    script = f"""
from concurrent.futures import ThreadPoolExecutor
import torch
from lcerank.reranking.reranker import Reranker
torch.set_num_threads(3)
torch.set_default_dtype(torch.float64)
state = torch.get_rng_state()
with torch.autocast("cpu"), torch.inference_mode():
    Reranker.load({TINY!r}, threads=2).rank("q", ["a", "b", "c"])
assert torch.get_num_threads() == ThreadPoolExecutor().submit(torch.get_num_threads).result() == 3
assert torch.is_grad_enabled() and torch.equal(state, torch.get_rng_state())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_pickle_preserves_scores():
    reranker = Reranker.load(TINY, precision="int8", device="cpu", max_length=20)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(reranker)).score(create_pairs(4)), reranker.score(create_pairs(4))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="requires os.fork")
def test_rank_succeeds_after_fork_and_after_main_thread_exits(tiny_reranker):
    script = f"""
import os, threading, torch
from lcerank import Reranker
torch.set_num_threads(2)
torch.ones(1 << 22).sum()
reranker = Reranker.load({TINY!r})
reranker.rank("q", ["a"])
if os.fork() == 0:
    print(len(reranker.rank("q", ["a"]) + Reranker.load({TINY!r}).rank("q", ["a"])), flush=True)
    os._exit(0)
os.wait()
threading.Thread(target=lambda: (threading.main_thread().join(), print(len(reranker.rank("q", ["a"] * 600))))).start()
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}  # The fixture cached the model.
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert process.stdout.split() == ["2", "600"], process.stderr


def test_rerank_reorders_top_depth_and_keeps_remaining_order(tiny_reranker):
    texts = {"a": "Bananas.", "b": "Paris is the capital of France.", "c": "The capital of France: Paris.", "d": "x"}
    run = Run.from_dict({"q": {"a": 900, "b": 800, "d": 700, "c": 600}, "none": {}})
    queries = {"q": "capital of France", "none": "nothing"}
    reranked = tiny_reranker.rerank(run, Corpus.from_documents(texts), queries, depth=2).to_dict()
    assert list(reranked["q"]) == ["b", "a", "d", "c"]
    assert reranked["q"]["b"] == pytest.approx(tiny_reranker.score([(queries["q"], texts["b"])])[0], abs=1e-5)
    with pytest.raises(InputError, match="1 of the run's 2 queries have no text, for example 'none'"):
        tiny_reranker.rerank(run, Corpus.from_documents(texts), {"q": "x"})


@pytest.mark.slow
def test_rerank_reproduces_published_ndcg_on_trec_dl19(collections):
    directory = collections / "trec-dl19"
    inputs = Run.read(directory / "runs/bm25.trec"), Corpus.read(directory), read_queries(directory / "queries.jsonl")
    measured = evaluate(read_qrels(directory / "qrels.txt"), Reranker.load(MINILM).rerank(*inputs), ["nDCG@10"])
    assert measured.mean["nDCG@10"] == pytest.approx(0.7267, abs=0.003)
