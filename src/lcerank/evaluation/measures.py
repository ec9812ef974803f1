"""Ranking measures: parsing their names, and computing their per-query values and means."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from lcerank.data import Corpus, Qrels, Run
from lcerank.errors import InputError
from lcerank.evaluation.grades import GradedRanking, compute_cumulative_counts, grade_run
from lcerank.progress import log_message

DEFAULT_MEASURES = ("nDCG@10", "MRR@10", "R@100", "MAP")

_KIND_BY_ALIAS = {name.lower(): name for name in ("nDCG", "MRR", "R", "P", "MAP", "Judged")}
_KIND_BY_ALIAS |= {"rr": "MRR", "recall": "R", "precision": "P", "ap": "MAP"}


@dataclass(frozen=True)
class Measure:
    """A measure with the rank cutoff `k`, which is None for the whole ranking."""

    kind: str
    k: int | None

    @classmethod
    def parse(cls, name: str) -> Measure:
        """Parse `name`, in any letter case and under any alias. `str` of the result is the standard spelling."""
        match = re.fullmatch(r"([a-z]+)(?:@0*([1-9][0-9]{0,8}))?", name.strip().lower())
        if not match or match[1] not in _KIND_BY_ALIAS:
            raise InputError(
                f"{name!r} is not a measure. Use nDCG@k, MRR@k, R@k, P@k, MAP, MAP@k or Judged@k, "
                "with a k of 1 or more, for example nDCG@10."
            )
        measure = cls(_KIND_BY_ALIAS[match[1]], int(match[2]) if match[2] else None)
        if measure == cls("P", None):
            raise InputError(f"{name!r} needs a rank cutoff, for example P@10.")
        return measure

    def __str__(self) -> str:
        return self.kind if self.k is None else f"{self.kind}@{self.k}"

    def compute_per_query(self, ranking: GradedRanking, ideal: GradedRanking, relevance_level: int) -> np.ndarray:
        """Return each query's value for `ranking`. A document is relevant from the grade `relevance_level`."""
        ranking = ranking.filter_by_rank(self.k)
        hits = ranking.filter_by_grade(relevance_level)
        match self.kind:
            case "nDCG":
                return _divide_or_zero(_compute_dcg(ranking), _compute_dcg(ideal.filter_by_rank(self.k)))
            case "MRR":
                return hits.sum_by_query((compute_cumulative_counts(hits.query_indices) == 1) / hits.ranks)
            case "R" | "MAP":
                precisions = compute_cumulative_counts(hits.query_indices) / hits.ranks if self.kind == "MAP" else None
                relevant_counts = ideal.filter_by_grade(relevance_level).sum_by_query()
                return _divide_or_zero(hits.sum_by_query(precisions), relevant_counts)
            case "P":
                return hits.sum_by_query() / np.float64(self.k)
            case _:
                return _divide_or_zero(ranking.filter_by_grade(0).sum_by_query(), ranking.sum_by_query())


def _compute_dcg(ranking: GradedRanking) -> np.ndarray:
    # As in trec_eval, the gain is the grade itself, regardless of the relevance level.
    gains = ranking.filter_by_grade(1)
    return gains.sum_by_query(gains.grades / np.log2(gains.ranks + 1))


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Each array in `per_query` is aligned with `query_ids`. `unanswered` lists the judged queries with no results."""

    query_ids: list[str]
    per_query: dict[str, np.ndarray]
    unanswered: list[str]

    @property
    def mean(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.per_query.items()}

    def __repr__(self) -> str:
        means = ", ".join(f"{name} {mean:.4f}" for name, mean in self.mean.items())
        return f"Evaluation({len(self.query_ids):,} queries: {means})"


def evaluate(
    qrels: Qrels,
    run: Run,
    measures: str | Iterable[str] = DEFAULT_MEASURES,
    *,
    relevance_level: int = 1,
    corpus: Corpus | None = None,
    ignore_identical_ids: bool = False,
    run_name: str | None = None,
) -> Evaluation:
    """Compute `measures` for `run` on every query in `qrels`, as `trec_eval -c` does: one with no results scores 0.

    Results are keyed by the standard spelling, so `rr@10` is returned as `MRR@10`. With a `corpus` of chunks, a
    document has the rank of its best chunk. `ignore_identical_ids` drops each result with its query's id, as BEIR
    does for collections whose queries are also documents. `run_name` identifies the run in messages.
    """
    run_label = "the run" if run_name is None else f"run {run_name!r}"
    parsed_measures = [Measure.parse(name) for name in ([measures] if isinstance(measures, str) else measures)]
    if not parsed_measures:
        raise InputError("`measures` is empty. Pass at least one, for example nDCG@10.")
    if relevance_level < 1:
        raise InputError(f"`relevance_level` (the lowest relevant grade) must be at least 1; got {relevance_level}.")
    qrels = {query_id: labels for query_id, labels in qrels.items() if labels}
    if not qrels:
        raise InputError("`qrels` is empty. At least one judged query is required.")
    if qrels.keys().isdisjoint(run.query_ids):
        run_description = f"has ids such as {run.query_ids[0]!r}" if run.query_ids else "is empty"
        raise InputError(
            f"The qrels and {run_label} share no query: the qrels have ids such as {next(iter(qrels))!r}, "
            f"and {run_label} {run_description}. Check that both are for the same collection and split."
        )
    if corpus is not None:
        run = run.by_document(corpus.match_qrels_granularity(qrels))
    if ignore_identical_ids:
        run = run.drop_identical_ids()
    ranking, ideal = grade_run(qrels, run)
    if len(ranking.grades) and (ranking.grades < 0).all():
        retrieved_id, judged_id = run.doc_ids[run.docs[0]].as_py(), next(iter(next(iter(qrels.values()))))
        log_message(
            f"No result of {run_label} is judged: it has ids such as {retrieved_id!r}, and the qrels {judged_id!r}. "
            "If it lists chunks of the judged documents, pass --corpus."
        )
    values = {str(measure): measure.compute_per_query(ranking, ideal, relevance_level) for measure in parsed_measures}
    unanswered = [query_id for query_id, count in zip(qrels, ranking.sum_by_query(), strict=True) if not count]
    return Evaluation(list(qrels), values, unanswered)
