"""The paper's six claims, each tested as paired differences that are positive if it holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from lcerank.evaluation.statistics import CONFIDENCE, apply_holm_correction
from lcerank.workflows.study.collapse import SEPARATION
from lcerank.workflows.study.design import LOSSES, RANDOM_NEGATIVES
from lcerank.workflows.study.results import MEASURES, MRR, StudyResults
from lcerank.workflows.study.seeds import SeededEstimate, estimate_over_seeds

_NOT_SIGNIFICANT = "within noise"  # The value in report.json.
_Differences = Iterator[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class ClaimResult:
    """One comparison, by measure. `p_holm` tests the first measure, Holm-corrected over the claim's comparisons."""

    comparison: str
    differences: dict[str, SeededEstimate]
    p_holm: float

    @property
    def sign(self) -> int:
        """1 or -1 for a statistically significant difference, and otherwise 0."""
        return int(np.sign(next(iter(self.differences.values())).mean)) if self.p_holm < 1 - CONFIDENCE else 0


@dataclass(frozen=True)
class Claim:
    statement: str
    verdict: str
    results: list[ClaimResult]

    @property
    def display_verdict(self) -> str:
        return "not statistically significant" if self.verdict == _NOT_SIGNIFICANT else self.verdict


def _compute_lce_gain(results: StudyResults, measure: str, stage: str) -> np.ndarray:
    """Return `measure` for LCE minus pointwise, each trained and tested with the first stage `stage`."""
    lce, pointwise = (results.get_seed_values("losses", measure, stage, loss=loss) for loss in LOSSES)
    return lce - pointwise


def _compare_losses(results: StudyResults, measure: str) -> _Differences:
    if "losses" in results.seeds:
        gains = {stage: _compute_lce_gain(results, measure, stage) for stage in results.design.stages}
        yield from ((f"LCE − pointwise, behind {stage}", values) for stage, values in gains.items())
        if len(gains) > 1:
            yield "LCE − pointwise, mean of the first stages", np.mean(list(gains.values()), axis=0)


def _compare_gains(results: StudyResults, measure: str) -> _Differences:
    if "losses" in results.seeds and len(results.design.stages) > 1:
        weakest, *_, strongest = results.stages_by_quality
        growth = _compute_lce_gain(results, measure, strongest) - _compute_lce_gain(results, measure, weakest)
        yield f"LCE's gain behind {strongest} (strongest) − behind {weakest} (weakest)", growth


def _compare_negatives(results: StudyResults, measure: str) -> _Differences:
    def compute_mismatch_cost(loss: str) -> np.ndarray:
        costs = [
            results.get_seed_values("transfer", measure, stronger, loss=loss)
            - results.get_seed_values("transfer", measure, stronger, loss=loss, negatives=weaker)
            for weaker, stronger in combinations(results.stages_by_quality, 2)
        ]
        return np.mean(costs, axis=0)

    if "transfer" in results.seeds:
        yield "Own negatives − a weaker first stage's, with pointwise", compute_mismatch_cost("pointwise")
        yield "Own negatives − a weaker first stage's, with LCE", compute_mismatch_cost("lce")
        yield "That cost with pointwise − with LCE", compute_mismatch_cost("pointwise") - compute_mismatch_cost("lce")
    if "negatives" in results.seeds:
        localized = results.get_seed_values("negatives", measure)
        random = results.get_seed_values("negatives", measure, negatives=RANDOM_NEGATIVES)
        yield "Localized − random negatives", localized - random


def _compare_group_sizes(results: StudyResults, measure: str) -> _Differences:
    if "group-size" in results.seeds:
        smallest, *_, largest = results.design.group_sizes
        small, large = (results.get_seed_values("group-size", measure, group_size=size) for size in (smallest, largest))
        yield f"Groups of {largest} − groups of {smallest}", large - small


def _compare_model_sizes(results: StudyResults, measure: str) -> _Differences:
    if "model-size" in results.seeds:
        larger = results.get_seed_values("model-size", measure, model=results.design.larger_model, loss="pointwise")
        small = results.get_seed_values("model-size", measure, loss="lce")
        yield "Small with LCE − larger with pointwise", small - larger


def _compare_ensemble(results: StudyResults, measure: str) -> _Differences:
    if "ensemble" in results.seeds:
        # The best member is selected on the evaluated queries, which biases the comparison in its favour.
        best = max(results.design.ensemble_members, key=lambda member: results.get_values([member], MRR).mean())
        ensemble = results.get_values([results.design.ensemble], measure)
        yield "Ensemble − its best member", ensemble - results.get_values([best], measure)


# The statement, the function that yields its differences, and an additional measure to test.
_CLAIMS: tuple[tuple[str, Callable[[StudyResults, str], _Differences], str | None], ...] = (
    ("LCE beats pointwise training behind every first stage", _compare_losses, None),
    ("LCE's gain grows as the first stage gets stronger", _compare_gains, None),
    ("Negatives from a weaker or unrelated retriever hurt, and hurt LCE less", _compare_negatives, None),
    ("More negatives help, and prevent collapse", _compare_group_sizes, SEPARATION),
    ("A small model with LCE beats a larger one with pointwise training", _compare_model_sizes, None),
    ("An ensemble beats its best member", _compare_ensemble, None),
)


def evaluate_claims(results: StudyResults) -> list[Claim]:
    claims = []
    for statement, compare_systems, extra_measure in _CLAIMS:
        rows: dict[str, dict[str, SeededEstimate]] = {}
        for measure in MEASURES:
            for comparison, values in compare_systems(results, measure):
                rows.setdefault(comparison, {})[measure] = estimate_over_seeds(values)
        for comparison, values in compare_systems(results, extra_measure) if extra_measure else ():
            if extra_measure and values.size:
                rows[f"{comparison}, in {extra_measure}"] = {extra_measure: estimate_over_seeds(values)}
        holm_p_values = apply_holm_correction([next(iter(row.values())).p for row in rows.values()])
        claim_results = [ClaimResult(*row, p) for row, p in zip(rows.items(), holm_p_values, strict=True)]
        claims.append(Claim(statement, _summarize_signs({result.sign for result in claim_results}), claim_results))
    return claims


def _summarize_signs(signs: set[int]) -> str:
    if not signs:
        return "not tested"
    if -1 in signs:
        return "mixed" if 1 in signs else "contradicted"
    if 1 in signs:
        return "holds in part" if 0 in signs else "holds"
    return _NOT_SIGNIFICANT
