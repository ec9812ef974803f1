"""Ragged arrays: variable-length segments in one flat array. Segment i is `flat[offsets[i] : offsets[i + 1]]`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike


def compute_offsets(sizes: ArrayLike) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def compute_segment_ids(offsets: np.ndarray) -> np.ndarray:
    """Return the index of the segment that contains each element."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def concatenate_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + size)` for each pair of `starts` and `sizes`."""
    offsets = compute_offsets(sizes)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)


def batch_segments(offsets: np.ndarray, item_count: int) -> Iterator[slice]:
    """Yield slices of consecutive segments with about `item_count` elements each, to bound memory use."""
    starts = np.searchsorted(offsets, np.arange(item_count, offsets[-1], item_count))
    return (slice(*pair) for pair in pairwise(np.unique([0, *starts, len(offsets) - 1]).tolist()))


def find_unique_rows(rows: np.ndarray, count: int) -> np.ndarray:
    """Return the sorted unique values of `rows`, all below `count`. Unlike `np.unique`, it neither copies nor sorts."""
    is_present = np.zeros(count, bool)
    is_present[rows] = True
    return np.flatnonzero(is_present)


@dataclass(frozen=True, eq=False)
class RaggedArray:
    """A variable-length list of corpus rows for each query."""

    offsets: np.ndarray
    rows: np.ndarray

    @classmethod
    def from_lists(cls, lists: RaggedArray | Sequence[ArrayLike]) -> RaggedArray:
        if isinstance(lists, RaggedArray):
            return lists
        arrays = [np.asarray(values, np.int32) for values in lists]
        return cls(
            compute_offsets([len(values) for values in arrays]), np.concatenate([np.empty(0, np.int32), *arrays])
        )

    @classmethod
    def concatenate(cls, arrays: Sequence[RaggedArray]) -> RaggedArray:
        arrays = [cls.from_lists([]), *arrays]
        sizes = np.concatenate([array.sizes for array in arrays])
        return cls(compute_offsets(sizes), np.concatenate([array.rows for array in arrays]))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    def take(self, indices: np.ndarray) -> RaggedArray:
        sizes = self.offsets[indices + 1] - self.offsets[indices]
        return RaggedArray(compute_offsets(sizes), self.rows[concatenate_ranges(self.offsets[indices], sizes)])

    def filter_rows(self, keep_mask: np.ndarray) -> RaggedArray:
        """Return the same segments with only the rows for which `keep_mask` is true."""
        return RaggedArray(compute_offsets(keep_mask)[self.offsets], self.rows[keep_mask])

    def take_top(self, k: int) -> RaggedArray:
        sizes = np.minimum(self.sizes, k)
        return RaggedArray(compute_offsets(sizes), self.rows[concatenate_ranges(self.offsets[:-1], sizes)])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.rows[self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.rows[start:end] for start, end in pairwise(self.offsets))
