import numpy as np
import pytest
import pytrec_eval
from hypothesis import example, given
from hypothesis import strategies as st

from lcerank.data import Corpus, Run, read_qrels, write_qrels
from lcerank.data.readers import run_files, text_files
from lcerank.errors import InputError

ids = st.text(" \t\n\xa0#%07aZé␣␛", min_size=1, max_size=4)
scores = st.sampled_from([0.0, -0.0, 1.0, 1 + 1e-12, 1 - 1e-12, -1.0, -1 - 1e-12, 1e-60]) | st.floats(-1e300, 1e300)
results = st.dictionaries(ids, st.dictionaries(ids, scores, min_size=1, max_size=12), min_size=1, max_size=4)


def get_rankings(run):
    return {query: list(hits) for query, hits in run.to_dict().items()}


def sort_like_trec_eval(hits):
    return sorted(hits, key=lambda doc: (hits[doc], doc.encode()), reverse=True)


@given(results)
def test_from_dict_sorts_by_score_then_id_descending(results):
    run = Run.from_dict(results)

    assert get_rankings(run) == {query: sort_like_trec_eval(hits) for query, hits in results.items()}
    assert run.to_dict() == results


@given(results)
@example({"#q 1": {"a b": 1.0, "aZ": 1.0, "a": 1 + 1e-12, "z": 1 - 1e-12}})
def test_written_run_and_qrels_round_trip_and_match_trec_eval(tmp_path_factory, results):
    directory = tmp_path_factory.mktemp("written")
    run = Run.from_dict(results)
    # Grades decrease with rank, so nDCG is 1 only for the order of `run`.
    qrels = {query: {doc: len(docs) - i for i, doc in enumerate(docs)} for query, docs in get_rankings(run).items()}
    run.write(directory / "run", tag="my run")
    write_qrels(qrels, directory / "qrels")

    assert get_rankings(Run.read(directory / "run")) == get_rankings(run)
    assert read_qrels(directory / "qrels") == qrels
    lines, labels = ((directory / name).read_text(encoding="utf-8").splitlines() for name in ("run", "qrels"))
    assert not any(line.startswith("#") for line in lines + labels)
    parsed_run = pytrec_eval.parse_run(lines)
    rounded = {query: {doc: float(np.float32(hits[doc])) for doc in hits} for query, hits in parsed_run.items()}
    reference = pytrec_eval.RelevanceEvaluator(pytrec_eval.parse_qrel(labels), {"ndcg"}).evaluate(rounded)
    assert [values["ndcg"] for values in reference.values()] == pytest.approx([1.0] * len(results), abs=1e-12)


def test_write_preserves_plain_ids_scores_and_exact_ties(tmp_path):
    Run.from_dict({"007": {"a%20b": 0.1, "#c": 0.1, "NA": 2.5}, "none": {}}).write(tmp_path / "run", tag="t")

    assert (tmp_path / "run").read_text() == "007 Q0 NA 1 2.5 t\n007 Q0 a%20b 2 0.1 t\n007 Q0 #c 3 0.1 t\n"


def test_read_preserves_ids_and_line_numbers_across_blocks(file, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", 50)
    monkeypatch.setattr(run_files, "_BATCH_SIZE", 4)
    text = "# note\n" * 5 + "".join(f"q{i % 3} Q0 d{i % 11} 0 {i} x\n" for i in range(30))

    expected = {f"q{q}": {f"d{i % 11}": i for i in range(q, 30, 3)} for q in range(3)}
    run = Run.read(file(text))
    assert run.to_dict() == expected
    run.write(tmp_path / "rewritten.trec")
    assert get_rankings(Run.read(tmp_path / "rewritten.trec")) == get_rankings(run)
    with pytest.raises(InputError, match="line 36: query 'q2' lists document 'd2' again, after line 8"):
        Run.read(file(text + "q2 Q0 d2 0 1 x\n"))
    with pytest.raises(InputError, match="line 36"):
        Run.read(file(text + "q0 Q0 e 0 high x\n"))


@given(results, st.integers(1, 5), st.sampled_from([1.0, 1e-9, 1e12]))
def test_rescored_keeps_tail_below_head_in_float32(results, depth, scale):
    run = Run.from_dict(results)
    new_scores = np.random.default_rng(0).normal(size=len(run.take_top(depth).docs)) * scale
    rescored = run.rescore_top(depth, new_scores)

    score_iterator = iter(new_scores)
    for query, hits in rescored.to_dict().items():
        original_ranking = get_rankings(run)[query]
        head = {doc: next(score_iterator) for doc in original_ranking[:depth]}
        assert list(hits) == sort_like_trec_eval(head) + original_ranking[depth:]
        assert (np.diff(np.float32(list(hits.values()))[depth - 1 :]) < 0).all()


def test_search_returns_stored_results_by_query_id():
    run = Run.from_dict({"a": {"x": 1, "y": 2, "z": 3}, "b": {"x": 1}})

    assert list(get_rankings(run.search(queries={"new": "", "a": ""}, k=2)).items()) == [("new", []), ("a", ["z", "y"])]


def test_run_methods_accept_empty_run(tmp_path):
    run = Run.from_dict({}).select(["a"]).bind(Corpus.from_documents({"x": ""})).take_top(3).rescore_top(3, [])
    run.write(tmp_path / "run")

    assert run.to_dict() == {"a": {}}
    assert (tmp_path / "run").read_text() == ""


def test_bind_returns_corpus_rows_and_raises_on_unknown_listed_id():
    corpus = Corpus.from_documents({"d0": "", "d1": ""})
    run = Run.from_dict({"q": {"d1": 2, "D77": 1}})

    assert run.take_top(1).bind(corpus).docs.tolist() == [1]
    with pytest.raises(InputError, match="1 of 2 documents is not in the corpus, for example 'D77'"):
        run.bind(corpus)


def test_rescored_raises_on_non_finite_score():
    with pytest.raises(InputError, match="Query 'q' scores 'd' as nan"):
        Run.from_dict({"q": {"d": 1.0}}).rescore_top(1, [np.nan])
