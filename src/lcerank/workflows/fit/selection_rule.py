"""The rule that selects a model, depth and blend from their measured gains over the first stage."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from lcerank.data import Run
from lcerank.reranking.policy import Policy

# Run names. They are stored in report.json and in file names.
FIRST_STAGE, BASE, TUNED, FINAL, MODEL_ALONE = "first_stage", "base", "tuned", "final", "model_alone"
DISPLAY_NAMES = {FIRST_STAGE: "the first stage", BASE: "the starting model", TUNED: "the tuned model"}
PRIOR_BLEND = 0.4

_DEPTHS = (10, 20, 50, 100, 200, 500)
_BLENDS = tuple(tenths / 10 for tenths in range(10))  # 0.9 is never selected: it is only the neighbour of 0.8.

# Priors in nDCG@10 summed over queries, so that they dominate with few queries and decay as 1/n. They favour a
# blend near `PRIOR_BLEND`, and penalise each halving of the depth, tuning, and a change of the window mode.
_BLEND_PRIOR, _HALVING_PRIOR, _TUNING_PRIOR, _WINDOWS_PRIOR = 0.3, -0.15, -0.7, -0.3
# A compute penalty in mean nDCG@10: once for reranking, again for the full depth, and again for windows.
_COMPUTE_PENALTY = 0.002


@dataclass(frozen=True)
class RerankingCandidate:
    """A configuration to select from. `windowed` overrides the model's window mode with "max"."""

    model: str  # `BASE` or `TUNED`.
    depth: int
    blend: float
    windowed: bool = False


type Gains = Mapping[RerankingCandidate, np.ndarray]  # Per query: the candidate's nDCG@10 minus the first stage's.


def list_depths(max_depth: int) -> list[int]:
    return [*(depth for depth in _DEPTHS if depth < max_depth), max_depth]


def compute_gains(
    candidate: RerankingCandidate, run: Run, logits: np.ndarray, evaluate_run: Callable[[Run], np.ndarray]
) -> dict[RerankingCandidate, np.ndarray]:
    """Return the gains of every blend at every depth up to `candidate.depth`, from the `logits` of that depth."""
    offsets, baseline = run.take_top(candidate.depth).offsets, evaluate_run(run)
    ranks = np.arange(len(logits)) - offsets[:-1].repeat(np.diff(offsets))
    return {
        replace(candidate, depth=depth, blend=blend): (
            evaluate_run(Policy(depth, blend).reorder_run(run, logits[ranks < depth])) - baseline
        )
        for depth in list_depths(candidate.depth)
        for blend in _BLENDS
    }


def select_candidate(gains: Gains) -> RerankingCandidate | None:
    """Return the best candidate, or None for the first stage alone.

    The starting model's gains may cover extra queries, after those of the tuned model. It is therefore compared with
    the first stage on all of them, and the winner is compared with the tuned model on the shared queries.
    """
    candidates = [candidate for candidate in gains if candidate.blend < _BLENDS[-1]]
    # Require a positive measured gain, so that the priors alone cannot select the starting model.
    base_candidates = [candidate for candidate in candidates if candidate.model == BASE and gains[candidate].mean() > 0]
    tuned_candidates = [candidate for candidate in candidates if candidate.model == TUNED]
    baseline = max([None, *base_candidates], key=lambda candidate: _estimate_utility(candidate, gains, None))
    shared_count = len(gains[tuned_candidates[0]]) if tuned_candidates else None
    return max([baseline, *tuned_candidates], key=lambda candidate: _estimate_utility(candidate, gains, shared_count))


def _estimate_utility(candidate: RerankingCandidate | None, gains: Gains, query_count: int | None) -> float:
    """Return the expected gain on new queries, from the first `query_count`, minus the compute penalty."""
    if candidate is None:
        return 0.0
    # Adjacent blends differ mostly by sampling error, so their gains are averaged.
    blend_index = _BLENDS.index(candidate.blend)
    blends = _BLENDS[blend_index - 1 : blend_index + 2] if blend_index else _BLENDS[:1]
    observed = np.mean([gains[replace(candidate, blend=blend)][:query_count] for blend in blends], axis=0)
    depth_fraction = candidate.depth / max(other.depth for other in gains)
    prior = (
        _BLEND_PRIOR * (1 - ((candidate.blend - PRIOR_BLEND) / (1 - PRIOR_BLEND)) ** 2)
        + _HALVING_PRIOR * -math.log2(depth_fraction)
        + _TUNING_PRIOR * (candidate.model == TUNED)
        + _WINDOWS_PRIOR * candidate.windowed
    )
    return float(observed.sum() + prior) / len(observed) - _COMPUTE_PENALTY * (1 + depth_fraction + candidate.windowed)
