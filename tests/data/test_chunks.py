"""Chunked corpora whose qrels refer to parent documents."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcerank import evaluate, mine
from lcerank.cli import main
from lcerank.data import Corpus, Dataset, Run
from lcerank.errors import InputError

PARENTS = {"a1": "A", "a2": "A", "a3": "A", "b1": "B", "b2": "B", "c1": "C", "whole": ""}
CHUNKS = [{"chunk_id": chunk, "doc_id": parent, "text": f"text {chunk}"} for chunk, parent in PARENTS.items()]
CORPUS = Corpus.from_documents(CHUNKS)


def create_run(*chunks):
    return Run.from_dict({"q": {chunk: -rank for rank, chunk in enumerate(chunks)}})


def mine_pool_ids(run, grades, **settings):
    groups = mine(run, {"q": grades}, CORPUS, {"q": "why"}, **settings)
    return [CORPUS.ids.take(pool[0]).to_pylist() for pool in (groups.positives, groups.negatives)]


@given(st.dictionaries(st.sampled_from("pq"), st.dictionaries(st.sampled_from([*PARENTS]), st.integers(0, 3))))
def test_by_document_scores_parent_as_its_best_chunk(results):
    expected = {query: {} for query in results}
    for query, hits in results.items():
        for chunk in sorted(hits, key=hits.get):
            expected[query][PARENTS[chunk] or chunk] = hits[chunk]
    run = Run.from_dict(results).by_document(CORPUS)

    assert run.fingerprint == Run.from_dict(expected).fingerprint
    assert run.by_document(CORPUS) is run


def test_mine_uses_best_chunk_as_positive_and_no_sibling_chunk_as_negative():
    run = create_run("b1", "a2", "whole", "a1")

    assert mine_pool_ids(run, {"A": 1, "C": 1}) == [["a2"], ["b1", "whole"]]
    assert mine_pool_ids(run, {"A": 1, "C": 1}, positives="all") == [["a2", "c1"], ["b1", "whole"]]


def test_parents_are_ignored_when_qrels_refer_to_chunks():
    run, qrels = create_run("a2", "a1"), {f"q{i}": {"a1": 1} for i in range(3)}

    assert mine_pool_ids(run, {"a1": 1}) == [["a1"], ["a2"]]
    assert evaluate({"q": {"a1": 1}}, run, "MRR", corpus=CORPUS).mean == {"MRR": 0.5}
    assert not Dataset.read(corpus=CORPUS, queries={query: query for query in qrels}, qrels=qrels).corpus.is_chunked


def test_dataset_accepts_qrels_on_parent_documents():
    qrels = {f"q{i}": {"A": 1, "whole": 1} for i in range(3)}
    dataset = Dataset.read(corpus=CHUNKS, queries={query: query for query in qrels}, qrels=qrels)

    assert dataset.corpus.is_chunked
    assert not any("not in the corpus" in note for note in dataset.notes)


def test_eval_aggregates_chunks_with_corpus_and_suggests_flag_without_it(file, tmp_path, capsys):
    create_run("b1", "b2", "a3", "a1").write(tmp_path / "run")
    arguments = ["eval", str(file("q 0 A 1\n")), str(tmp_path / "run"), "-m", "MRR", "--json"]

    assert main([*arguments, "--corpus", str(file(json.dumps(CHUNKS), "chunks.json"))]) == 0
    assert json.loads(capsys.readouterr().out)["runs"]["run"]["MRR"]["mean"] == pytest.approx(0.5)
    main(arguments)
    assert "--corpus" in capsys.readouterr().err


def test_by_document_accepts_parent_ids_and_raises_on_unknown_ids():
    assert evaluate({"q": {"A": 1}}, create_run("B", "A", "whole"), ["MRR"], corpus=CORPUS).mean == {"MRR": 0.5}
    with pytest.raises(InputError, match="not in the corpus"):
        create_run("B", "Z").by_document(CORPUS)
