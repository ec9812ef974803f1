import shutil
from pathlib import Path

import pytest
from models import TINY, compute_reference_scores
from pytest import approx
from scipy.special import expit
from workflows.toy_collection import CORPUS, QUERIES, SPLITS

from lcerank import Corpus, Pipeline, Reranker, Run, fit, open_index
from lcerank.data import Dataset
from lcerank.errors import InputError
from lcerank.reranking.policy import Policy
from lcerank.retrieval.saved import read_saved_tag
from lcerank.workflows.first_stage import FirstStage

QUERY = "what does the otter eat near rivers"
LABELED_INPUTS = {"corpus": CORPUS, "queries": QUERIES, "qrels": SPLITS["train"]}


def save_index(directory, retriever):
    FirstStage(Dataset.read(None, **LABELED_INPUTS), retriever).save(directory)
    return directory


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return save_index(tmp_path_factory.mktemp("pipeline") / "index", "ql")


@pytest.fixture
def set_policy(monkeypatch):
    """Return a function that sets the policy of every model loaded afterwards."""
    return lambda policy: monkeypatch.setattr("lcerank.reranking.reranker._read_policy", lambda _: policy)


def test_search_reranks_top_with_transformers_scores_and_preserves_tail(index):
    first_stage_hits = open_index(index)[0].search({"q": QUERY}, 12).to_dict()["q"]
    head, tail = list(first_stage_hits)[:8], list(first_stage_hits)[8:]
    logits = dict(
        zip(head, compute_reference_scores(TINY, [(QUERY, CORPUS[document_id]) for document_id in head]), strict=True)
    )
    pipeline = Pipeline.load(TINY, index, depth=8, precision="fp32")

    results = pipeline.search(QUERY, k=12)

    assert [result.id for result in results] == sorted(head, key=logits.get, reverse=True) + tail
    for rank, result in enumerate(results, 1):
        assert (result.rank, result.text, result.first_stage_score) == (
            rank,
            CORPUS[result.id],
            first_stage_hits[result.id],
        )
        assert list(first_stage_hits)[result.first_stage_rank - 1] == result.id
        assert result.probability == (approx(expit(logits[result.id]), rel=1e-3) if rank <= 8 else None)
    assert str(pipeline) == f"{TINY} reorders the top 8 of ql."


@pytest.mark.parametrize("blend", [0.6, 1])
def test_search_applies_depth_and_blend_like_rerank(index, set_policy, blend):
    set_policy(Policy(depth=15, blend=blend))
    pipeline = Pipeline.load(TINY, index, precision="fp32")
    queries = {"q": QUERY}

    run = pipeline.reranker.rerank(pipeline.retriever.search(queries, 20), pipeline.corpus, queries)

    assert {result.id: result.score for result in pipeline.search(QUERY, 20)} == approx(run.to_dict()["q"], abs=1e-4)
    assert (pipeline.policy.depth, pipeline.policy.blend) == (15, blend)


def search_answer_last(query):
    """A first stage that ranks the only document about otters and rivers 31st."""
    return {document_id: 40.0 - rank for rank, document_id in enumerate([*list(CORPUS)[5:35], "otter-2"])}


@pytest.mark.parametrize("retriever", [search_answer_last, lambda query: search_answer_last(query)])
def test_pipeline_ignores_depth_and_blend_fitted_for_another_retriever(index, set_policy, retriever):
    tag = open_index(index)[0].tag
    set_policy(Policy(depth=10, blend=0.6, first_stage=tag))

    with pytest.warns(UserWarning, match=f"--first-stage {tag}"):
        pipeline = Pipeline.load(TINY, index, retriever=retriever)
    explicit_pipeline = Pipeline.load(TINY, index, retriever=retriever, first_stage=tag)

    assert pipeline.search(QUERY)[0].id == "otter-2"
    assert "top 100" in str(pipeline)
    assert "blend" not in str(pipeline)
    assert explicit_pipeline.search(QUERY, 31)[30].id == "otter-2"


@pytest.mark.filterwarnings("ignore:.*were fitted for")
def test_pipeline_applies_policy_only_with_the_fitted_settings_or_function(index, set_policy, tmp_path):
    set_policy(Policy(20, 0.6, first_stage=open_index(index)[0].tag))
    assert str(Pipeline.load(TINY, index)).endswith("top 20 of ql, with blend 0.6.")
    assert str(Pipeline.load(TINY, index, mu=7)).endswith("top 100 of ql.")
    assert str(Pipeline.load(TINY, index, retriever="bm25")).endswith("top 100 of bm25.")

    first_stage = FirstStage(Dataset.read(None, **LABELED_INPUTS), search_answer_last, None, None)
    first_stage.save(tmp_path / "index")
    set_policy(Policy(20, 0.6, first_stage=first_stage.tag))
    assert str(Pipeline.load(TINY, tmp_path / "index")).endswith("top 100 of bm25 (in place of search_answer_last).")
    assert str(Pipeline.load(TINY, tmp_path / "index", retriever=search_answer_last)).endswith("with blend 0.6.")


@pytest.mark.filterwarnings("ignore:.*were fitted for")
def test_policy_without_a_recorded_first_stage_applies_only_behind_its_own_index(tmp_path):
    output = Path(__file__).parents[1] / "stored/1/fit"
    moved_model = shutil.copytree(output / "model", tmp_path / "model")
    reranker, (retriever, corpus) = Reranker.load(output / "model"), open_index(output / "index")

    matching_pipelines = [
        Pipeline.load(output),
        Pipeline.load(moved_model, output / "index"),
        Pipeline(reranker, retriever, corpus),
    ]
    other_pipelines = [Pipeline.load(output, retriever="ql"), Pipeline(reranker, search_answer_last, corpus)]

    assert [(pipeline.policy.depth, pipeline.policy.blend) for pipeline in matching_pipelines] == [(4, 0.5)] * 3
    assert [(pipeline.policy.depth, pipeline.policy.blend) for pipeline in other_pipelines] == [(100, 0)] * 2


@pytest.mark.parametrize("name", ["bm25-tuned", "ql", "hdct"])
def test_reopened_retriever_and_its_runs_have_the_saved_tag(name):
    directory = Path(__file__).parents[1] / "stored/1/retrievers" / name
    retriever, _ = open_index(directory)

    assert retriever.search({"q": "otter"}).tag == retriever.tag == read_saved_tag(directory)
    assert retriever.tag.startswith(name.removesuffix("-tuned"))


def test_search_scores_title_and_returns_document_fields():
    fields = {"title": "Otters", "text": "They eat fish."}
    corpus = Corpus.from_documents({"007": fields})

    (result,) = Pipeline(Reranker.load(TINY, precision="fp32"), lambda _: {"007": 1.0}, corpus).search(QUERY)

    assert (result.id, result.fields) == ("007", fields)
    assert result.score == approx(compute_reference_scores(TINY, [(QUERY, "Otters They eat fish.")])[0], abs=1e-4)


def test_pipeline_raises_on_missing_index_or_invalid_arguments(index):
    with pytest.raises(InputError, match="also pass --index"):
        Pipeline.load(TINY)
    pipeline = Pipeline.load(TINY, index)
    with pytest.raises(InputError, match="`query` must be a single string"):
        pipeline.search(["one", "two"])
    with pytest.raises(InputError, match="`k` must be at least 1; got 0"):
        pipeline.search(QUERY, 0)
    assert pipeline.search("") == []


@pytest.mark.slow
def test_moved_fit_output_reproduces_final_run(tmp_path):
    splits = {"dev_qrels": SPLITS["dev"], "test_qrels": SPLITS["test"]}
    fit(
        **LABELED_INPUTS,
        **splits,
        output=tmp_path / "out",
        model=TINY,
        max_groups=200,
        precision="fp32",
        shortcuts=False,
    )
    output = shutil.move(tmp_path / "out", tmp_path / "moved")
    pipeline = Pipeline.load(output, precision="fp32")

    for query, final_hits in Run.read(output / "runs" / "final.trec").to_dict().items():
        assert [result.id for result in pipeline.search(QUERIES[query], len(final_hits))] == list(final_hits)
