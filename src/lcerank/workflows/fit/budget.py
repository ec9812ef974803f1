"""The sizes of a job's stages: derived from the length of training, or from a time budget."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, replace
from typing import Self

from lcerank.progress import format_duration
from lcerank.workflows.fit.selection_rule import list_depths

# Enough to compare the starting model with the first stage. Training queries extend a smaller dev split to this size.
SUFFICIENT_QUERIES = 100
MIN_QUERIES = 10

_SAMPLE_SIZES = (20, 30, 50, 75, SUFFICIENT_QUERIES, 150, 200, 300, 500, 1_000, 2_000, 5_000, 10_000)
_MAX_DEV_QUERIES = 2_000
_MAX_SHORTCUT_QUERIES = 100
_EVALUATION_FRACTION = 0.4  # Fraction of `time_budget` reserved for evaluation.
_OUTPUT_SECONDS = 2.0  # Reserved for rendering the report and writing the output.
_GROUP_MARGIN = 1.2  # Training can shorten its schedule to meet a deadline, but cannot extend it.
_LATENCY_COST = 5  # The cost of the latency measurements, in reranked queries.
_MIN_WINDOWS_PER_DOCUMENT = 1.25  # Below this mean, scoring in windows is not evaluated.
_SIZE_KEYS = "groups", "depth", "dev", "borrowed", "test", "shortcuts"  # The stored keys of `JobSizes`, in field order.


class TimeBudget:
    """This process's time in each stage, and its remaining time out of `total_seconds`, if that is not None."""

    def __init__(self, total_seconds: float | None = None) -> None:
        self.total_seconds = total_seconds
        self.stage_seconds: dict[str, float] = {}
        self._start_time = time.perf_counter()

    @property
    def elapsed_seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def get_remaining_seconds(self) -> float:
        """Return the time available before the output must be written. The value differs between processes."""
        return math.inf if self.total_seconds is None else self.total_seconds - self.elapsed_seconds - _OUTPUT_SECONDS

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        start_seconds = self.elapsed_seconds
        yield
        self.stage_seconds[stage] = self.stage_seconds.get(stage, 0.0) + self.elapsed_seconds - start_seconds


@dataclass(frozen=True)
class JobSizes:
    group_count: int
    depth: int  # The reranking depth on dev and test.
    dev_count: int
    extra_dev_count: int  # Training queries on which the starting model is also evaluated.
    test_count: int
    shortcut_count: int  # Dev queries for early exits and int8.

    def to_json(self) -> dict[str, int]:
        return dict(zip(_SIZE_KEYS, astuple(self), strict=True))

    @classmethod
    def from_json(cls, stored: dict[str, int]) -> Self:
        return cls(*(stored[key] for key in _SIZE_KEYS))


@dataclass(frozen=True)
class UnitCosts:
    """Training and scoring times, measured on the current device."""

    seconds_per_group: float
    seconds_per_pair: float


@dataclass(frozen=True)
class Workload:
    """The inputs of the size calculation. They exclude timings, so sizes are reproducible without a time budget."""

    group_size: int
    depth: int
    max_candidates: int  # The most first-stage results of any query.
    windows_per_document: float
    model_count: int
    dev_count: int  # `dev_count`, `extra_dev_count` and `test_count` count the available queries.
    extra_dev_count: int
    test_count: int
    max_eval_queries: int | None
    min_eval_queries: int
    shortcut_pair_count: int | None  # Extra pairs scored per dev query for early exits and int8. None disables both.

    def get_windowed_depth(self, depth: int) -> int:
        """Return the depth at which windows cost about twice one model's pass, or 0 if few documents are long."""
        if self.windows_per_document < _MIN_WINDOWS_PER_DOCUMENT:
            return 0
        depths = list_depths(depth)
        return max((step for step in depths if step * self.windows_per_document <= 2 * depth), default=depths[0])

    def compute_default_sizes(self, group_count: int) -> JobSizes:
        """Limit dev and test to half the cost of training each, taking a training pair to cost four scored pairs."""
        if self.max_eval_queries:
            return self._clamp_sizes(group_count, self.depth, self.max_eval_queries, self.max_eval_queries)
        query_limit = max(group_count * self.group_size / self.depth, self.min_eval_queries)
        query_count = max(size for size in _SAMPLE_SIZES if size <= query_limit)
        # A slightly larger test split is not sampled, so that the metrics are comparable with published ones.
        test_count = self.test_count if self.test_count <= 1.5 * query_count else query_count
        return self._clamp_sizes(group_count, self.depth, min(query_count, _MAX_DEV_QUERIES), test_count)

    def compute_budgeted_sizes(self, seconds: float, max_groups: int, costs: UnitCosts) -> JobSizes:
        """Reduce evaluation until it fits its fraction of `seconds`, and give training the rest."""

        def count_groups(training_seconds: float) -> int:
            return min(max(int(_GROUP_MARGIN * training_seconds / costs.seconds_per_group), 1), max_groups)

        evaluation_limit = max(_EVALUATION_FRACTION * seconds, seconds - max_groups * costs.seconds_per_group)
        for sizes in self._iterate_smaller_sizes(self.compute_default_sizes(count_groups(seconds - evaluation_limit))):
            if self.estimate_evaluation_seconds(sizes, costs) <= evaluation_limit:
                break
        return replace(sizes, group_count=count_groups(self.compute_training_seconds(sizes, costs, seconds)))

    def compute_training_seconds(self, sizes: JobSizes, costs: UnitCosts, seconds: float) -> float:
        """Return the part of `seconds` that evaluation does not need."""
        return max(seconds - self.estimate_evaluation_seconds(sizes, costs), 0.0)

    def estimate_evaluation_seconds(self, sizes: JobSizes, costs: UnitCosts) -> float:
        test_pairs = sizes.test_count * self.count_pairs_per_test_query(sizes)
        pair_count = self.count_selection_pairs(sizes) + test_pairs + self.count_shortcut_pairs(sizes)
        return pair_count * costs.seconds_per_pair

    def count_selection_pairs(self, sizes: JobSizes) -> float:
        depth = min(sizes.depth, self.max_candidates)
        return (
            sizes.dev_count * self._count_pairs_per_query(sizes.depth) + (sizes.extra_dev_count + _LATENCY_COST) * depth
        )

    def count_pairs_per_test_query(self, sizes: JobSizes) -> float:
        """Include a third of a pass for the final run, which is scored separately if its depth is smaller."""
        return self._count_pairs_per_query(sizes.depth) + min(sizes.depth, self.max_candidates) / 3

    def count_shortcut_pairs(self, sizes: JobSizes) -> float:
        return sizes.shortcut_count * (2 * min(sizes.depth, self.max_candidates) + (self.shortcut_pair_count or 0))

    def describe_estimate(self, sizes: JobSizes, costs: UnitCosts, training_seconds: float) -> str:
        pair_counts = {
            f"to select a model on {sizes.dev_count:,} dev queries": self.count_selection_pairs(sizes),
            f"to test on {sizes.test_count:,} of {self.test_count:,} queries": (
                sizes.test_count * self.count_pairs_per_test_query(sizes)
            ),
            "for early exits and int8": self.count_shortcut_pairs(sizes),
        }
        stages = {f"to train on {sizes.group_count:,} groups": training_seconds}
        stages |= {stage: pair_count * costs.seconds_per_pair for stage, pair_count in pair_counts.items()}
        details = ", ".join(f"{format_duration(seconds)} {stage}" for stage, seconds in stages.items() if seconds)
        return f"This will take about {format_duration(sum(stages.values()))}: {details}."

    def _count_pairs_per_query(self, depth: int) -> float:
        windowed_pairs = self.windows_per_document * min(self.get_windowed_depth(depth), self.max_candidates)
        return self.model_count * min(depth, self.max_candidates) + windowed_pairs

    def _clamp_sizes(self, group_count: int, depth: int, dev_limit: int, test_limit: int) -> JobSizes:
        dev_count = min(dev_limit, self.dev_count)
        extra_count = min(max(min(dev_limit, SUFFICIENT_QUERIES) - dev_count, 0), self.extra_dev_count)
        shortcut_count = 0 if self.shortcut_pair_count is None else min(dev_count, _MAX_SHORTCUT_QUERIES)
        return JobSizes(group_count, depth, dev_count, extra_count, min(test_limit, self.test_count), shortcut_count)

    def _iterate_smaller_sizes(self, default: JobSizes) -> Iterator[JobSizes]:
        """Yield `default`, and then sizes without shortcuts, with fewer queries and with less depth."""
        yield default
        shallow_depth, min_depth = min(20, self.depth), min(10, self.depth)
        steps = [(self.depth, count) for count in _SAMPLE_SIZES[::-1] if count >= SUFFICIENT_QUERIES]
        steps += [(depth, SUFFICIENT_QUERIES) for depth in list_depths(self.depth)[::-1] if depth >= shallow_depth]
        steps += [(shallow_depth, count) for count in _SAMPLE_SIZES[::-1] if count < SUFFICIENT_QUERIES]
        steps += [(min_depth, _SAMPLE_SIZES[0]), (min_depth, MIN_QUERIES)]
        for depth, count in steps:
            limits = min(count, default.dev_count + default.extra_dev_count), min(count, default.test_count)
            yield replace(self._clamp_sizes(default.group_count, depth, *limits), shortcut_count=0)
