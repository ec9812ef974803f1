"""The reranking depth, blend and calibration that `fit` selected on the dev set."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lcerank.data import Run
from lcerank.data.ragged import compute_segment_ids
from lcerank.errors import InputError
from lcerank.reranking.calibration import Calibration
from lcerank.retrieval.tags import normalize_tag

_GENERIC_RUN_TAG = "first_stage"  # Version 0.1.0 wrote this tag for every first stage.
UNRECORDED_FIRST_STAGE = "unrecorded"  # The `first_stage` of a stored policy from before policies recorded one.

_MIN_DEVIATION = 1e-3  # A floor, so that the first-stage scores still order candidates with equal logits.


@dataclass(frozen=True)
class Policy:
    """`depth` and `blend` apply to the first stage with the tag `first_stage`, or to any if it is None."""

    depth: int = 100  # The number of top first-stage results that the model scores.
    blend: float = 0.0  # The weight of the first-stage score. At 1, the first-stage order is unchanged.
    advised: bool = True  # Whether reranking improved on the first stage on dev.
    threshold: float | None = None  # The minimum probability for a document to count as relevant.
    calibration: Calibration | None = None
    first_stage: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.depth, Integral) or self.depth < 1:
            raise InputError(f"`depth` must be an integer of at least 1; got {self.depth!r}.")
        if not isinstance(self.blend, Real) or not 0 <= float(self.blend) <= 1:
            raise InputError(f"`blend` (the weight of the first-stage score) must be from 0 to 1; got {self.blend!r}.")

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Policy:
        """Return the policy that a model's manifest stores, or the default one if `record` is empty."""
        if not record:
            return cls()
        calibration = record.get("calibration")
        return cls(
            depth=record.get("depth", cls.depth),
            blend=record.get("blend", cls.blend),
            advised=record.get("advised", cls.advised),
            threshold=record.get("threshold"),
            calibration=Calibration(calibration["slope"], calibration["intercept"]) if calibration else None,
            first_stage=record.get("first_stage", UNRECORDED_FIRST_STAGE),
        )

    def to_json(self) -> dict[str, Any]:
        calibration = self.calibration
        return {
            "depth": self.depth,
            "blend": self.blend,
            "advised": self.advised,
            "threshold": self.threshold,
            "calibration": calibration and {"slope": calibration.slope, "intercept": calibration.intercept},
            "first_stage": self.first_stage,
        }

    def replace(self, **overrides: Any) -> Policy:
        """Return a copy with the `overrides` that are not None."""
        return replace(self, **{name: value for name, value in overrides.items() if value is not None})

    def check_first_stage(self, tag: str | None) -> bool:
        """Return whether `depth` and `blend` apply to scores from the first stage `tag`, and warn if they do not.

        A caller that passes scores without a tag states that they are the fitted first stage's.
        """
        if (
            tag is None
            or tag == _GENERIC_RUN_TAG
            or self.first_stage in (None, UNRECORDED_FIRST_STAGE, normalize_tag(tag))
        ):
            return True
        self.warn_not_applied(tag)
        return False

    def warn_not_applied(self, tag: str | None) -> None:
        origin = "an unknown first stage" if tag is None else repr(tag)
        flag_hint = "" if tag is None else f" (--first-stage {self.first_stage})"
        warnings.warn(
            f"depth={self.depth} and blend={self.blend:g} were fitted for the first stage {self.first_stage!r}, and "
            f"the candidates come from {origin}, so neither applies. If it is the same first stage, pass "
            f"first_stage={self.first_stage!r}{flag_hint}. Otherwise run fit with it.",
            stacklevel=4,
        )

    def resolve_overrides(self, tag: str | None, depth: int | None, blend: float | None) -> Policy:
        """Return the policy to use after the first stage `tag`, with a caller's `depth` and `blend` if not None."""
        is_applicable = (depth is not None and blend is not None) or self.check_first_stage(tag)
        policy = self if is_applicable else replace(self, depth=Policy.depth, blend=Policy.blend, first_stage=None)
        return policy.replace(depth=depth, blend=blend)

    def select_candidates(self, first_stage_scores: ArrayLike, document_count: int) -> np.ndarray:
        """Return the indices of the top `depth` documents by `first_stage_scores`, which the model must score."""
        return _argsort_descending(first_stage_scores, document_count)[: self.depth]

    def compute_final_scores(self, logits: ArrayLike, first_stage_scores: ArrayLike) -> np.ndarray:
        """Return the scores of one query's documents from the `logits` of its top `depth`. The others rank below."""
        retrieval_scores = np.asarray(first_stage_scores, np.float64)
        head, tail = np.split(_argsort_descending(retrieval_scores, len(retrieval_scores)), [self.depth])
        scores = np.empty(len(retrieval_scores))
        scores[head] = self._blend_scores(logits, retrieval_scores[head], np.zeros(len(head), np.intp))
        scores[tail] = scores[head].min(initial=np.inf) - 1 - np.arange(len(tail))
        return scores

    def reorder_run(self, run: Run, logits: ArrayLike) -> Run:
        """Return `run` reordered by `logits`, which correspond to `run.take_top(depth).docs`."""
        top = run.take_top(self.depth)
        return run.rescore_top(self.depth, self._blend_scores(logits, top.scores, compute_segment_ids(top.offsets)))

    def _blend_scores(self, logits: ArrayLike, retrieval_scores: np.ndarray, query_indices: np.ndarray) -> np.ndarray:
        """Rescale each query's `retrieval_scores` to the mean and deviation of its `logits`, then interpolate.

        The result is therefore independent of the first stage's scale, and on the scale of the logits.
        """
        model_scores = np.asarray(logits, np.float64)
        if not self.blend or not len(model_scores):
            return model_scores
        mean, deviation = _compute_query_moments(model_scores, query_indices)
        retrieval_mean, retrieval_deviation = _compute_query_moments(retrieval_scores, query_indices)
        z_scores = (retrieval_scores - retrieval_mean) / np.where(retrieval_deviation > 0, retrieval_deviation, np.inf)
        return (1 - self.blend) * model_scores + self.blend * (mean + np.maximum(deviation, _MIN_DEVIATION) * z_scores)


def _argsort_descending(first_stage_scores: ArrayLike, document_count: int) -> np.ndarray:
    try:
        scores = np.asarray(first_stage_scores, np.float64)
    except TypeError, ValueError:
        scores = np.array(np.nan)
    if scores.shape != (document_count,) or not np.isfinite(scores).all():
        raise InputError(f"first_stage_scores must be one finite number for each of the {document_count:,} documents.")
    return np.argsort(-scores, kind="stable")


def _compute_query_moments(values: np.ndarray, query_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each of `values`, the mean and the standard deviation over its query."""
    sizes = np.bincount(query_indices)[query_indices]
    mean = np.bincount(query_indices, values)[query_indices] / sizes
    return mean, np.sqrt(np.bincount(query_indices, (values - mean) ** 2)[query_indices] / sizes)
