import math

import numpy as np
import pytest
from embedders import save_embedder
from workflows.toy_collection import CORPUS, QUERIES, SPLITS

from lcerank import Corpus, Index, QueryLikelihood, Run, mine, open_index
from lcerank.data import Dataset
from lcerank.errors import InputError
from lcerank.retrieval.registry import RETRIEVER_SPECS, RetrieverConfig
from lcerank.workflows.first_stage import FirstStage


def make_config(settings):
    return RetrieverConfig.pop_from(dict(settings or {}))


def read_dataset(corpus=CORPUS, queries=QUERIES, splits=SPLITS):
    train, dev, test = splits.values()
    return Dataset.read(corpus=corpus, queries=queries, qrels=train, dev_qrels=dev, test_qrels=test)


def test_builtin_retriever_applies_settings_and_displays_them():
    dataset = read_dataset()
    stage = FirstStage(dataset, "ql", config=make_config({"mu": 50, "language": "de", "k1": None}))
    expected = QueryLikelihood(Index.build(dataset.corpus, language="de"), 50).search(QUERIES, 3)

    assert stage.search(QUERIES, 3).to_dict() == expected.to_dict()
    assert stage.display_name == "ql (mu=50, language=de)"


def test_bm25_tuned_uses_only_training_labels():
    corpus, queries = {}, {str(n): f"a{n} b{n}" for n in range(20)}
    for n in queries:
        corpus |= {f"repeats{n}": f"a{n} " * 30, f"both{n}": f"a{n} b{n} " + "filler " * 28}
    train, held_out = {n: {f"repeats{n}": 1} for n in "01"}, [(n, {f"both{n}": 1}) for n in list(queries)[2:]]
    dataset = read_dataset(corpus, queries, {"train": train, "dev": dict(held_out[:9]), "test": dict(held_out[9:])})
    stage = FirstStage(dataset, "bm25-tuned")

    assert list(stage.search(["19"], 1).to_dict()["19"]) == ["repeats19"]
    assert stage.display_name == "bm25-tuned (k1=2, b=0)"


def test_first_stage_ignores_grades_below_relevance_level():
    corpus, queries = {}, {str(n): f"a{n} b{n}" for n in range(8)}
    for n in queries:
        corpus |= {f"repeats{n}": f"a{n} " * 30, f"both{n}": f"a{n} b{n} " + "filler " * 28}
    qrels = {n: {f"repeats{n}": 2} if n == "0" else {f"both{n}": 1} for n in queries}

    def get_top_ids(level):
        dataset = Dataset(Corpus.read(corpus), queries, qrels, {}, {}, relevance_level=level)
        return list(FirstStage(dataset, "bm25-tuned").search(["7"], 1).to_dict()["7"])

    assert (get_top_ids(1), get_top_ids(2)) == (["both7"], ["repeats7"])


@pytest.mark.parametrize("convert", [dict, list, iter, lambda hits: [*hits, (hits[0][0], -9)]])
def test_first_stage_accepts_search_function(convert):
    def search_engine(text):
        return convert([(f"{text.split()[0]}-{n}", np.float32(score)) for n, score in enumerate([5, 1, 3, 3, 0])])

    stage = FirstStage(read_dataset(), search_engine)

    assert stage.search(["owl.beta"], 2).to_dict() == {"owl.beta": {"owl-0": 5, "owl-3": 3}}
    assert stage.display_name == "search_engine"


@pytest.mark.parametrize(
    "results", [None, ["owl-1"], ["12"], {"owl-1": math.nan}, [("owl-1", "high")], Run.from_dict({})]
)
def test_search_raises_when_function_returns_invalid_results(results):
    with pytest.raises(InputError, match=r"for query 'owl.beta'. Return \{document id: score\}"):
        FirstStage(read_dataset(), lambda text: results).search(["owl.beta"], 2)


@pytest.mark.parametrize(
    ("retriever", "settings", "message"),
    [
        (None, {"language": "elvish"}, "elvish"),
        ("ql", {"mu": -1}, "`mu` must be .*; got -1"),
        ("bm25-tuned", {"k1": 2}, "no setting k1"),
        (print, {"language": "de"}, "cannot use language"),
    ],
)
def test_first_stage_raises_on_invalid_setting_before_indexing(retriever, settings, message):
    with pytest.raises(InputError, match=message):
        FirstStage(read_dataset(), retriever, config=make_config(settings))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


def get_settings(name, embedder):
    models = {"hdct": {"weighter": embedder}, "dense": {"dense_model": embedder, "query_prefix": "ask: "}}
    return {**models, "hybrid": models["dense"], "bm25": {"k1": 3}, "ql": {"mu": 5}}.get(name)


@pytest.mark.parametrize("name", [spec.name for spec in RETRIEVER_SPECS])
def test_open_index_returns_same_results_with_empty_cache(name, embedder, tmp_path, monkeypatch):
    stage = FirstStage(read_dataset(), name, config=make_config(get_settings(name, embedder)))
    expected = stage.search(SPLITS["test"], 5).to_dict()
    stage.save(tmp_path / "index")
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path / "cache"))
    retriever, corpus = open_index(tmp_path / "index")

    assert retriever.search({query: QUERIES[query] for query in expected}, 5).to_dict() == expected
    assert dict(zip(corpus.ids.to_pylist(), corpus.get_texts(range(len(corpus))), strict=True)) == CORPUS
    assert not (tmp_path / "cache").exists()
    assert str(embedder.parent) not in stage.display_name
    other, _ = open_index(tmp_path / "index", "bm25", k1=1)
    assert other.search(QUERIES).to_dict() == Index.build(corpus).search(QUERIES, k1=1).to_dict()


def test_open_index_uses_vectors_and_prefixes_of_overriding_model(embedder, tmp_path):
    dataset, other = read_dataset(), save_embedder(tmp_path / "other", {"prompts": {"query": "q: ", "document": "d: "}})
    FirstStage(dataset, "dense", config=make_config(get_settings("dense", embedder))).save(tmp_path / "index")
    expected = Index.build(dataset.corpus).search(QUERIES, 3, "dense", dense_model=other)

    assert open_index(tmp_path / "index", dense_model=other)[0].search(QUERIES, 3).to_dict() == expected.to_dict()


def test_open_index_substitutes_bm25_for_custom_function_with_message(tmp_path, capsys):
    dataset = read_dataset()
    FirstStage(dataset, lambda text: {}).save(tmp_path / "index")
    retriever, _ = open_index(tmp_path / "index")

    assert retriever.search(QUERIES).to_dict() == Index.build(dataset.corpus).search(QUERIES).to_dict()
    assert "BM25 is used instead" in capsys.readouterr().err


def test_first_stage_reuses_cache_entries_until_input_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path))

    def list_new_entries(dataset, queries=SPLITS["test"], k=5):
        old_entries = set(tmp_path.glob("kept/*/"))
        FirstStage(dataset, "bm25-tuned").search(queries, k)
        return sorted(entry.name.partition("-")[0] for entry in set(tmp_path.glob("kept/*/")) - old_entries)

    assert list_new_entries(read_dataset()) == ["index", "run", "tuning"]
    with monkeypatch.context() as patch:
        patch.delattr("lcerank.retrieval.inverted_index.build_postings")
        patch.delattr("lcerank.retrieval.lexical.bm25.search_top_k")
        assert list_new_entries(read_dataset()) == []
    assert list_new_entries(read_dataset(), k=6) == list_new_entries(read_dataset(), SPLITS["dev"]) == ["run"]
    assert list_new_entries(
        read_dataset(queries=QUERIES | dict.fromkeys(list(SPLITS["test"])[:1], "another question"))
    ) == ["run"]
    assert "tuning" in list_new_entries(
        read_dataset(splits=SPLITS | {"train": dict(list(SPLITS["train"].items())[1:])})
    )
    assert list_new_entries(read_dataset(CORPUS | {"new": "text"})) == ["index", "run", "tuning"]


@pytest.mark.parametrize("positives", ["retrieved", "all"])
def test_mine_with_retriever_equals_mine_with_its_run(positives):
    dataset = read_dataset()
    run = Index.build(dataset.corpus).search(QUERIES, retriever="ql", mu=5)
    inputs, options = (dataset.train, dataset.corpus, QUERIES), {"depth": 3, "positives": positives}

    assert mine(None, *inputs, retriever="ql", mu=5, **options).fingerprint == mine(run, *inputs, **options).fingerprint
    with pytest.raises(InputError, match="`run` and `retriever` are mutually exclusive"):
        mine(run, *inputs, retriever="ql")
