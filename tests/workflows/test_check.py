import math
import random
from dataclasses import replace

import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st
from models import TINY
from transformers import AutoTokenizer

import lcerank
from lcerank import Corpus, Recipe, Run
from lcerank.data import Dataset
from lcerank.workflows.check import check_data
from lcerank.workflows.check.documents import find_empty_and_duplicate_documents
from lcerank.workflows.check.tokens import tokenize_sample

WORDS = """
    river stone garden window summer doctor market yellow engine letter island winter bridge forest castle silver
    animal pocket candle mirror valley church coffee pencil rabbit school ticket button carpet desert flower hammer
"""
CHINESE = "节流阀俗称油门，是一个可以调节液体压力的构造，可调整进入引擎的空气量"
RUSSIAN = "Выдра питается рыбой и живёт возле чистых рек и озёр"


class Collection:
    """A collection with no data problems. Query qN's positive is dN, which the run ranks second of five."""

    def __init__(self):
        rng = random.Random(0)
        self.corpus = {f"d{n}": " ".join(rng.choices(WORDS.split(), k=30)) for n in range(800)}
        self.queries = {f"q{n}": f"{n} {' '.join(self.corpus[f'd{n}'].split()[:3])}" for n in range(800)}
        self.qrels, self.dev_qrels, self.test_qrels = (
            {f"q{n}": {f"d{n}": 1} for n in range(*bounds)} for bounds in [(0, 100), (100, 200), (200, 800)]
        )
        id_offsets = [100, 0, 200, 300, 400]
        self.run = {
            f"q{n}": {f"d{(n + offset) % 800}": -rank for rank, offset in enumerate(id_offsets)} for n in range(800)
        }

    def get_findings(self, **settings):
        inputs = vars(self) | {"run": Run.from_dict(self.run)}
        return {finding.name: finding for finding in lcerank.check(**inputs, model=TINY, **settings).findings}

    def get_only_finding(self, name, **settings):
        """Return the finding `name`, and assert that the only other one is "recall", which is always reported."""
        findings = self.get_findings(**settings)
        assert findings.keys() == {"recall", name}
        assert findings[name].remedy
        return findings[name]


@pytest.fixture
def collection():
    return Collection()


def test_check_reports_only_recall_on_clean_collection(collection):
    (recall,) = collection.get_findings().values()

    assert (recall.name, recall.count, recall.total, recall.warning) == ("recall", 0, 200, False)
    assert f"nDCG@10 is {1 / math.log2(3):.3f}, and a perfect reranker would reach 1.000" in recall.message


def test_recall_and_oracle_ndcg_match_trec_eval_at_depth(collection):
    for n in range(120):
        collection.run[f"q{n}"][f"d{n}"] = -9
    collection.dev_qrels["q199"] |= {"d0": 2}
    qrels = collection.qrels | collection.dev_qrels
    top_ids = {query: sorted(collection.run[query], key=collection.run[query].get)[-3:] for query in qrels}
    oracle_run = {query: {doc: qrels[query].get(doc, 0) for doc in docs} for query, docs in top_ids.items()}
    values = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut_10", "recall_5"}).evaluate(oracle_run).values()

    recall = collection.get_only_finding("recall", depth=3)

    assert (recall.count, recall.warning) == (120, True)
    assert f"recall@3 is {sum(metrics['recall_5'] for metrics in values) / 200:.3f}," in recall.message
    assert f"would reach {sum(metrics['ndcg_cut_10'] for metrics in values) / 200:.3f}." in recall.message
    assert int(recall.example.split("'")[1][1:]) < 120


def test_check_warns_when_first_stage_is_nearly_optimal(collection):
    for n in range(2, 200):
        collection.run[f"q{n}"][f"d{n}"] = 9

    finding = collection.get_only_finding("little_room")

    assert (finding.count, finding.total, finding.warning) == (198, 200, True)


def test_check_counts_queries_with_missing_or_low_graded_positive(collection):
    collection.qrels |= {"q3": {"gone": 1}, "q4": {"d4": 0}, "q5": {"gone": 1, "d5": 1}}

    finding = collection.get_only_finding("no_positive")

    assert (finding.count, finding.total, finding.warning) == (2, 200, False)
    assert "'q3'" in finding.example


def test_check_reports_queries_without_qrels(collection):
    collection.queries["stray"] = "who labelled this"

    assert collection.get_only_finding("unused_queries").example == "query 'stray' ('who labelled this')"


def test_check_counts_queries_with_only_positives_or_no_results(collection):
    collection.run |= {f"q{n}": {f"d{n}": 1} for n in range(10)} | {"q10": {}}

    finding = collection.get_only_finding("no_negative")

    assert (finding.count, finding.warning) == (11, True)


def test_duplicate_detection_ignores_case_whitespace_and_empty_documents(collection):
    text = collection.corpus["d7"]
    collection.corpus |= {"copy": text, "shout": text.upper().replace(" ", " \n"), "blank": " ", "void": ""}

    findings = collection.get_findings()

    assert [findings[name].count for name in ("duplicate_documents", "empty_documents")] == [2, 2]
    assert findings["duplicate_documents"].example.startswith("'d7' and 'copy'")
    assert findings["empty_documents"].example == "document 'blank'"


@given(st.lists(st.tuples(st.text("aAb é", max_size=3), st.text("ab", max_size=1)), min_size=1, max_size=20))
def test_duplicate_and_empty_counts_match_set_reference(documents):
    corpus = Corpus.from_documents({n: {"text": text, "title": title} for n, (text, title) in enumerate(documents)})
    keys = [key for text, title in documents if (key := (text or title).lower().replace(" ", ""))]
    expected = {"duplicate_documents": len(keys) - len(set(keys)), "empty_documents": len(documents) - len(keys)}

    actual = {finding.name: finding.count for finding in find_empty_and_duplicate_documents(corpus)}

    assert actual == {name: count for name, count in expected.items() if count}


def test_check_reports_duplicate_and_reworded_queries_across_splits(collection):
    collection.queries["q1"] = collection.queries["q700"].upper() + "?"
    collection.queries["q701"] = ", ".join(collection.queries["q2"].split()[::-1])

    findings = collection.get_findings()

    leaked, reworded = findings["leaked_queries"], findings["reworded_queries"]
    assert (leaked.count, reworded.count) == (1, 1)
    assert "'q1'" in leaked.example and "'q701'" in reworded.example and "'q2'" in reworded.example


def test_check_reports_near_duplicate_of_positive_only_if_unjudged_and_on_topic(collection):
    for n in range(4):
        collection.corpus[f"d{n}"] += f" about {n}"
        collection.corpus[f"near{n}"] = "Reprinted: " + collection.corpus[f"d{n}"]
        collection.run[f"q{n}"][f"near{n}"] = 5
    collection.qrels["q1"]["near1"] = 0
    collection.corpus["near2"] = collection.corpus["near2"].replace("about 2", "about 999")
    collection.corpus["near3"] = " ".join(sorted(collection.corpus["near3"].split()))

    finding = collection.get_only_finding("unlabelled_positives")

    assert finding.count == 1 and finding.example.endswith("'near0' is a near-duplicate of 'd0'")


def test_check_reports_positive_of_another_query_with_same_text(collection):
    collection.queries["q1"] = collection.queries["q0"]
    collection.run["q0"]["d1"] = 5

    assert (
        "'d1' is relevant to another query with the same text"
        in collection.get_only_finding("unlabelled_positives").example
    )


def test_check_treats_chunks_of_relevant_document_as_relevant(collection):
    collection.corpus = {
        f"{doc}#{part}": {"parent": doc, "text": f"{text} {part}"}
        for doc, text in collection.corpus.items()
        for part in "ab"
    }
    collection.run = {
        q: {f"{doc}#{part}": s for doc, s in hits.items() for part in "ab"} for q, hits in collection.run.items()
    }

    assert {name: finding.count for name, finding in collection.get_findings().items()} == {"recall": 0}


def test_check_reports_truncated_tokens_unless_windows_are_enabled(collection):
    # Each word is one token. A pair has three special tokens, and the median query four of its own.
    finding = collection.get_only_finding("truncated_documents", max_length=27)

    assert (finding.count, finding.total, finding.warning) == (500, 500, True)
    assert "truncated to 20 tokens. On average, 33.3%" in finding.message
    assert collection.get_findings(max_length=27, windows="max").keys() == {"recall"}


def test_check_reports_query_longer_than_half_of_max_length(collection):
    collection.queries["q9"] = "river " * 300

    assert collection.get_only_finding("truncated_queries").example.endswith("has about 300 tokens")


def test_check_reports_unsupported_script_for_english_model(collection):
    collection.queries |= {f"q{n}": f"{n} {[CHINESE, RUSSIAN][n % 2]}" for n in range(30)}

    finding = collection.get_only_finding("unreadable_queries")

    assert (finding.count, finding.total, finding.warning) == (30, 100, True)


@pytest.mark.parametrize(
    ("model", "is_supported"), [("FacebookAI/roberta-base", False), ("FacebookAI/xlm-roberta-base", True)]
)
@pytest.mark.slow
def test_tokenize_sample_finds_unknown_tokens_for_byte_level_but_not_multilingual_model(model, is_supported):
    tokenizer = AutoTokenizer.from_pretrained(model).backend_tokenizer
    latin = "“Well,” the café’s owner said, “it’s a naïve plan, and you know it as well as I do.”"

    unknown_fractions = tokenize_sample(tokenizer, ["zh", "ru", "en"], [CHINESE, RUSSIAN, latin]).unknown_fractions

    assert (unknown_fractions < 1 / 3).tolist() == [is_supported, is_supported, True]


def test_check_warns_on_small_test_split_with_minimum_detectable_gain(collection):
    assert "Raise --max-eval-queries" in collection.get_only_finding("few_test_queries", max_eval_queries=100).remedy
    collection.test_qrels = dict(list(collection.test_qrels.items())[:25])
    collection.queries = dict(list(collection.queries.items())[:225])

    finding = collection.get_only_finding("few_test_queries")

    assert (finding.count, finding.warning) == (25, True)
    assert "less than about 0.098" in finding.message


def test_check_data_does_not_read_test_qrels(collection):
    run, recipe = Run.from_dict(vars(collection).pop("run")), Recipe(model=TINY)
    dataset = Dataset.read(**vars(collection))

    assert check_data(replace(dataset, test=dict.fromkeys(dataset.test)), run, recipe) == check_data(
        dataset, run, recipe
    )


@pytest.mark.parametrize(
    ("name", "warnings"),
    [
        ("scifact", set()),
        ("cmrc2018", {"unreadable_documents", "unreadable_queries"}),
        pytest.param("fairytaleqa", set(), marks=pytest.mark.slow),
        pytest.param("medquad", set(), marks=pytest.mark.slow),
        pytest.param("fairytaleqa-stories", {"truncated_documents"}, marks=pytest.mark.slow),
    ],
)
def test_check_reports_expected_warnings_on_public_collections(collections, name, warnings):
    actual = {finding.name for finding in lcerank.check(collections / name, model=TINY).warnings}

    assert actual == warnings


def test_check_reports_queries_that_retrieve_their_own_text(collection):
    for query_id in list(collection.qrels)[:20]:
        collection.corpus[query_id] = collection.queries[query_id].upper()
        collection.run[query_id][query_id] = 1

    finding = collection.get_only_finding("query_in_corpus")

    assert (finding.count, finding.total, finding.warning) == (20, 200, True)
    assert "--ignore-identical-ids" in finding.remedy
