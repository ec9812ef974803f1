"""Checks of the train and dev qrels, and of the first stage's results for their queries."""

from collections.abc import Iterator

from lcerank.config.recipe import Recipe
from lcerank.data import Dataset, Qrels, Run
from lcerank.data.duplicates import normalize_text
from lcerank.evaluation import evaluate
from lcerank.workflows.check.diagnostic import DataDiagnostic, format_example

_MEASURE = "nDCG@10"
_MIN_ORACLE_NDCG = 0.7
_MIN_ORACLE_GAIN = 0.02
_SELF_MATCH_DEPTH = 5  # A document with the query's exact text is ranked at or near the top.


def get_relevant_ids(grades: dict[str, int], recipe: Recipe) -> list[str]:
    return [document for document, grade in grades.items() if grade >= recipe.relevance_level]


def find_queries_without_positives(dataset: Dataset, qrels: Qrels, recipe: Recipe) -> Iterator[DataDiagnostic]:
    queries = dataset.queries
    positives = {query: get_relevant_ids(grades, recipe) for query, grades in qrels.items()}
    missing_ids = set(dataset.corpus.find_missing_parent_ids(set().union(*positives.values())))
    if affected_ids := [query for query in qrels if missing_ids.issuperset(positives[query])]:
        yield DataDiagnostic(
            "no_positive",
            len(affected_ids),
            len(qrels),
            f"{len(affected_ids):,} of {len(qrels):,} training and dev queries have no relevant document in the "
            "corpus.",
            f"query {format_example(affected_ids[0], queries[affected_ids[0]])}",
            "They provide no training signal. Check that the qrels use the corpus's ids, and grades of "
            f"{recipe.relevance_level} or more (--relevance-level).",
            warning=len(affected_ids) > 0.05 * len(qrels),
        )
    used_ids = {*qrels, *dataset.test, *dataset.leaked_query_ids}
    if unused_ids := [query for query in queries if query not in used_ids]:
        yield DataDiagnostic(
            "unused_queries",
            len(unused_ids),
            len(queries),
            f"{len(unused_ids):,} of {len(queries):,} queries are in no split: they have no positive label or no text.",
            f"query {format_example(unused_ids[0], queries[unused_ids[0]])}",
            "If they should be used, check that the qrels use the same query ids.",
            warning=False,
        )


def find_queries_in_corpus(dataset: Dataset, qrels: Qrels, run: Run, recipe: Recipe) -> Iterator[DataDiagnostic]:
    """Report queries that retrieve their own text as a document that is not relevant. `run` is bound to the corpus."""
    run = run.take_top(_SELF_MATCH_DEPTH)
    texts, document_ids = dataset.corpus.get_texts(run.docs, ["text"]), run.doc_ids.take(run.docs).to_pylist()
    self_matches = {}
    for query_id, start, stop in zip(run.query_ids, run.offsets, run.offsets[1:], strict=False):
        query, positives = normalize_text(dataset.queries[query_id]), get_relevant_ids(qrels[query_id], recipe)
        for text, document_id in zip(texts[start:stop], document_ids[start:stop], strict=True):
            # The length test avoids normalizing texts that are too long to match.
            if len(text) <= 4 * len(query) + 8 and normalize_text(text) == query and document_id not in positives:
                self_matches[query_id] = document_id
    if self_matches:
        query_id, document_id = next(iter(self_matches.items()))
        count, total = len(self_matches), len(run.query_ids)
        yield DataDiagnostic(
            "query_in_corpus",
            count,
            total,
            f"{count:,} of {total:,} sampled queries retrieve their own text as a document.",
            f"query {format_example(query_id, dataset.queries[query_id])} is document {document_id!r}",
            "It is never a training negative, but evaluation counts it as not relevant. Remove these documents; or, if "
            "they have their queries' ids, measure runs with `lcerank eval --ignore-identical-ids`, as BEIR does.",
            warning=count > 0.05 * total,
        )


def check_first_stage(dataset: Dataset, qrels: Qrels, run: Run, recipe: Recipe) -> Iterator[DataDiagnostic]:
    """Report the recall and oracle nDCG@10 of `run`, which has exactly the queries of `qrels`."""
    run = run.by_document(dataset.corpus)
    candidates, total = run.to_dict(), len(qrels)
    retrieved_positives = {query: candidates[query].keys() & get_relevant_ids(qrels[query], recipe) for query in qrels}
    missed_ids = [query for query in qrels if not retrieved_positives[query]]
    oracle_run = Run.from_dict({query: {doc: qrels[query].get(doc, 0) for doc in candidates[query]} for query in qrels})
    baseline, oracle = (
        evaluate(qrels, scored_run, [_MEASURE, "R"], relevance_level=recipe.relevance_level).mean
        for scored_run in (run, oracle_run)
    )
    is_oracle_low = oracle[_MEASURE] < _MIN_ORACLE_NDCG
    yield DataDiagnostic(
        "recall",
        len(missed_ids),
        total,
        f"The first stage's recall@{recipe.depth} is {baseline['R']:.3f}, and it retrieves a positive for "
        f"{total - len(missed_ids):,} of {total:,} sampled queries. Its {_MEASURE} is {baseline[_MEASURE]:.3f}, and "
        f"a perfect reranker would reach {oracle[_MEASURE]:.3f}.",
        f"query {format_example(missed_ids[0], dataset.queries[missed_ids[0]])}" if missed_ids else "",
        "To raise that upper bound, use a larger --depth or a better first stage, such as --retriever hybrid."
        * bool(missed_ids),
        warning=is_oracle_low,
    )
    if not is_oracle_low and oracle[_MEASURE] - baseline[_MEASURE] < _MIN_ORACLE_GAIN:
        solved_ids = [query for query in qrels if next(iter(candidates[query]), None) in retrieved_positives[query]]
        yield DataDiagnostic(
            "little_room",  # The stored name for a low upper bound on the gain.
            len(solved_ids),
            total,
            f"The first stage already ranks a positive first for {len(solved_ids):,} of {total:,} sampled queries, "
            f"so a reranker can add at most {oracle[_MEASURE] - baseline[_MEASURE]:.3f} to {_MEASURE}.",
            f"query {format_example(solved_ids[0], dataset.queries[solved_ids[0]])}" if solved_ids else "",
            "Check that the queries were not copied from their documents, and label some harder queries.",
            warning=True,
        )
    if affected_ids := [query for query in qrels if len(retrieved_positives[query]) == len(candidates[query])]:
        yield DataDiagnostic(
            "no_negative",
            len(affected_ids),
            total,
            f"{len(affected_ids):,} of {total:,} sampled queries have no negative: their results are all relevant, or "
            "there are none.",
            f"query {format_example(affected_ids[0], dataset.queries[affected_ids[0]])}",
            "They provide no training signal. Use a larger --depth, or a first stage that returns more results.",
            warning=len(affected_ids) > 0.05 * total,
        )
