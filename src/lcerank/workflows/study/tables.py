"""The result table of each experiment."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from lcerank.workflows.study.collapse import HARD_NEGATIVE_COUNT, SEPARATION, SPREAD
from lcerank.workflows.study.design import LOSSES, RANDOM_NEGATIVES
from lcerank.workflows.study.results import MEASURES, StudyResults
from lcerank.workflows.study.seeds import SeededEstimate, estimate_over_seeds

NO_RERANKER = "none"


@dataclass(frozen=True)
class ResultRow:
    """`labels` identifies the system, and `values` is keyed by measure."""

    labels: dict[str, str | int]
    values: dict[str, SeededEstimate]


@dataclass(frozen=True)
class ResultTable:
    title: str
    caption: str
    seeds: list[int]
    rows: list[ResultRow]


_Rows = Iterator[ResultRow]


def _build_row(labels: dict[str, str | int], values: dict[str, np.ndarray]) -> ResultRow:
    maxima = {measure: np.inf if measure == SPREAD else 1.0 for measure in values}
    return ResultRow(
        labels, {name: estimate_over_seeds(table, 0.0, maxima[name]) for name, table in values.items() if table.size}
    )


def _tabulate_losses(results: StudyResults) -> _Rows:
    for stage in results.design.stages:
        yield _build_row(
            {"first_stage": stage, "loss": NO_RERANKER}, {m: results.get_baseline_values(stage, m) for m in MEASURES}
        )
        for loss in reversed(LOSSES):
            values = {m: results.get_seed_values("losses", m, stage, loss=loss) for m in MEASURES}
            yield _build_row({"first_stage": stage, "loss": loss}, values)


def _tabulate_transfer(results: StudyResults) -> _Rows:
    stages = results.design.stages
    for loss, trained, tested in product(reversed(LOSSES), stages, stages):
        values = {m: results.get_seed_values("transfer", m, tested, loss=loss, negatives=trained) for m in MEASURES}
        yield _build_row({"loss": loss, "trained_behind": trained, "tested_behind": tested}, values)


def _tabulate_group_size(results: StudyResults) -> _Rows:
    for size in results.design.group_sizes:
        values = {m: results.get_seed_values("group-size", m, group_size=size) for m in (*MEASURES, SEPARATION, SPREAD)}
        yield _build_row({"group_size": size}, values)


def _tabulate_negatives(results: StudyResults) -> _Rows:
    for source in RANDOM_NEGATIVES, results.design.main_stage:
        yield _build_row(
            {"negatives": source}, {m: results.get_seed_values("negatives", m, negatives=source) for m in MEASURES}
        )


def _tabulate_model_size(results: StudyResults) -> _Rows:
    small, larger = results.design.recipe.model, str(results.design.larger_model)
    for model, loss in (small, "pointwise"), (larger, "pointwise"), (small, "lce"):
        values = {m: results.get_seed_values("model-size", m, model=model, loss=loss) for m in MEASURES}
        yield _build_row({"model": model, "loss": loss}, values)


def _tabulate_ensemble(results: StudyResults) -> _Rows:
    design = results.design
    systems = {f"{member.trials[0].model}, seed {member.trials[0].seed}": member for member in design.ensemble_members}
    for name, system in (systems | {"ensemble": design.ensemble}).items():
        yield _build_row({"model": name}, {m: results.get_values([system], m) for m in MEASURES})


_TABLES = {
    "losses": (
        _tabulate_losses,
        "Loss × first stage",
        "Each reranker is trained on negatives from the first stage it is tested behind.",
    ),
    "transfer": (
        _tabulate_transfer,
        "Training retriever × test retriever",
        "The same models, each tested behind every first stage.",
    ),
    "group-size": (
        _tabulate_group_size,
        "Group size and collapse",
        "Trained with {loss} behind {main}. Separation is how often a positive outscores one of the first stage's "
        f"{HARD_NEGATIVE_COUNT} best-ranked negatives, and spread is the standard deviation of those scores. "
        "A collapsed model has 0.5 and 0.",
    ),
    "negatives": (
        _tabulate_negatives,
        "Localized against random negatives",
        "Trained with {loss} on the same queries and positives, and tested behind {main}.",
    ),
    "model-size": (
        _tabulate_model_size,
        "Training against size",
        "Trained on the same groups, and tested behind {main}.",
    ),
    "ensemble": (_tabulate_ensemble, "Ensemble", "Trained with {loss} behind {main}, and averaged on a common scale."),
}


def build_tables(results: StudyResults) -> dict[str, ResultTable]:
    """Return the table of each experiment in `results` that has finished at least one seed."""
    caption_values = {"loss": results.design.recipe.loss, "main": results.design.main_stage}
    return {
        name: ResultTable(title, caption.format(**caption_values), results.seeds[name], list(build_rows(results)))
        for name, (build_rows, title, caption) in _TABLES.items()
        if name in results.seeds
    }
