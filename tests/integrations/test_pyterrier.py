import pandas as pd
import pytest
from models import TINY
from workflows.toy_collection import CORPUS, QUERIES, SPLITS

import lcerank
from lcerank.errors import InputError

pt = pytest.importorskip("pyterrier")

from lcerank.integrations.pyterrier import LceTransformer, PyTerrierRetriever  # noqa: E402


def build_results_frame(example):
    """Return interleaved rows for two queries, with empty titles as missing values."""
    return pd.DataFrame(
        {
            "qid": qid,
            "query": example.query,
            "docno": f"00{index}",
            "score": 9.0 - index,
            **document,
            "title": document["title"] or None,
        }
        for index, document in enumerate(example.documents)
        for qid in ("b", "a")
    )


def test_transformer_returns_transformers_logits_and_new_ranks(example, reranker):
    first_stage = pt.Transformer.from_df(build_results_frame(example), uniform=True)
    topics = pd.DataFrame({"qid": ["b", "a"], "query": example.query})

    results = (first_stage >> LceTransformer(reranker) % 3)(topics)

    assert results["qid"].tolist() == [*"bbbaaa"]
    assert results["docno"].tolist() == [f"00{index}" for index in example.order[:3]] * 2
    assert results["rank"].tolist() == [0, 1, 2] * 2
    assert results["score"].tolist() == pytest.approx(example.logits[example.order[:3]].tolist() * 2, abs=1e-3)


def test_experiment_measures_gain_over_first_stage(example, reranker):
    first_stage = pt.Transformer.from_df(build_results_frame(example))
    topics = pd.DataFrame({"qid": ["a"], "query": example.query})
    qrels = pd.DataFrame({"qid": ["a"], "docno": f"00{example.order[0]}", "label": 1})

    table = pt.Experiment([first_stage, first_stage >> LceTransformer(reranker)], topics, qrels, ["recip_rank"])

    assert table["recip_rank"].tolist() == pytest.approx([1 / (example.order[0] + 1), 1])


def test_transformer_passes_scores_to_policy_without_mutating_frame(example, passthrough_reranker):
    frame = build_results_frame(example)

    assert LceTransformer(passthrough_reranker)(frame)["docno"].tolist() == ["000", "001", "002", "003"] * 2
    assert frame.equals(build_results_frame(example))


def test_transformer_supports_inspection_and_raises_without_text_column(example, reranker):
    transformer = LceTransformer(reranker)

    assert {"score", "rank"} <= set(pt.inspect.transformer_outputs(transformer, ["qid", "query", "docno", "text"]))
    with pytest.raises(pt.validate.InputValidationError, match="text"):
        transformer(build_results_frame(example).drop(columns="text"))


def test_retriever_keeps_maximum_score_per_document():
    rows = [("q", 7, 1.0), ("q", 8, 2.0), ("q", 7, 3.0), ("q", 9, 0.5), ("other", 7, 1.0)]
    retriever = PyTerrierRetriever(pt.Transformer.from_df(pd.DataFrame(rows, columns=["qid", "docno", "score"])))

    assert retriever.search({"q": "one", "none": "two"}, 2).to_dict() == {"q": {"7": 3.0, "8": 2.0}, "none": {}}
    with pytest.raises(InputError, match="returned no docno or score column"):
        PyTerrierRetriever(pt.Transformer.identity()).search({"q": "one"})


def test_fit_mines_from_pipeline_and_reports_it_as_first_stage(tmp_path):
    def search_by_subject(topics):
        results = topics.merge(pd.DataFrame({"n": range(5)}), how="cross")
        return results.assign(
            docno=results["query"].str.split().str[0] + "-" + results["n"].astype(str), score=-results["n"]
        )

    lcerank.fit(
        corpus=CORPUS,
        queries=QUERIES,
        qrels=SPLITS["train"],
        retriever=PyTerrierRetriever(pt.apply.generic(search_by_subject)),
        output=tmp_path / "out",
        model=TINY,
        max_groups=8,
        max_eval_queries=5,
        shortcuts=False,
    )

    first_stage = lcerank.Run.read(tmp_path / "out/runs/first_stage.trec").to_dict()
    assert len(first_stage) == 5
    assert all(
        list(results) == [f"{QUERIES[query_id].split()[0]}-{n}" for n in range(5)]
        for query_id, results in first_stage.items()
    )
    assert "PyTerrier (ApplyGenericTransformer)" in (tmp_path / "out/report.json").read_text()
