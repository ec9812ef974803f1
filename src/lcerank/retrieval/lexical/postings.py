"""Postings of raw counts: for each term, the documents that contain it and its frequency in each."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lcerank.jit import compile_kernel
from lcerank.retrieval.arrays import concatenate_on_disk
from lcerank.retrieval.lexical.analysis import analyse_words
from lcerank.retrieval.lexical.words import get_buffers, split_words

# A term is common if it occurs in 1 / 16 of the documents. A dense column is then faster to read than postings.
_COMMON_TERM_RATIO = 16
_STORED_ARRAYS = ("offsets", "docs", "counts", "lengths", "column_of", "columns")


class Matches(NamedTuple):
    """Text `i` has the terms `terms[starts[i] : starts[i + 1]]` with `counts`, and `unknown[i]` unindexed terms."""

    starts: np.ndarray
    terms: np.ndarray
    counts: np.ndarray
    unknown: np.ndarray


@dataclass(frozen=True)
class Postings:
    """Term `t` occurs `counts[i]` times in row `docs[i]`, for `i` from `offsets[t]` up to `offsets[t + 1]`.

    A common term has its counts a second time, as `columns[column_of[t]][row]`, with zeros where it is absent.
    """

    terms: pa.Array  # large_string, in byte order
    offsets: np.ndarray  # int64
    docs: np.ndarray  # uint32, ascending within a term
    counts: np.ndarray  # the smallest unsigned type that holds them
    lengths: np.ndarray  # uint32: the sum of each row's counts
    column_of: np.ndarray  # int32; -1 for a rare term
    columns: np.ndarray

    def __post_init__(self) -> None:
        # Numba would compile each kernel twice, for writable arrays and for mapped ones.
        for array in self.offsets, self.docs, self.counts, self.lengths, self.columns:
            array.flags.writeable = False

    @classmethod
    def from_arrays(
        cls, terms: pa.Array, offsets: np.ndarray, docs: np.ndarray, counts: np.ndarray, lengths: np.ndarray
    ) -> Postings:
        """Return postings with the given arrays, and with dense columns for the common terms."""
        common_terms = np.flatnonzero(np.diff(offsets) * _COMMON_TERM_RATIO >= len(lengths))
        column_of = np.full(len(terms), -1, np.int32)
        column_of[common_terms] = np.arange(len(common_terms))

        def build_column(start: int, end: int) -> np.ndarray:
            column = np.zeros(len(lengths), counts.dtype)
            column[docs[start:end]] = counts[start:end]
            return column

        columns = concatenate_on_disk(map(build_column, offsets[common_terms], offsets[common_terms + 1]), counts.dtype)
        return cls(terms, offsets, docs, counts, lengths, column_of, columns.reshape(len(common_terms), len(lengths)))

    def write(self, directory: Path) -> None:
        for name in _STORED_ARRAYS:
            np.save(directory / f"{name}.npy", getattr(self, name))
        batch = pa.record_batch({"terms": self.terms})
        with pa.ipc.new_file(str(directory / "terms.arrow"), batch.schema) as writer:
            writer.write(batch)

    @classmethod
    def read(cls, directory: Path) -> Postings:
        """Memory-map the postings in `directory`. The kernels check no bounds, so verify its manifest first."""
        terms = pa.ipc.open_file(pa.memory_map(str(directory / "terms.arrow"))).get_batch(0).column(0)
        return cls(terms, *(np.asarray(np.load(directory / f"{name}.npy", "r")) for name in _STORED_ARRAYS))

    def match(self, texts: pa.Array, language: str) -> Matches:
        """Return the term ids of each of `texts`, analysed in `language`."""
        words, word_counts = split_words(texts)
        words = words.dictionary_encode()
        targets = pa.array(analyse_words(words.dictionary.to_pylist(), language), pa.large_string())
        term_ids = find_strings(self.terms, targets)
        indices, text_indices = words.indices.to_numpy(), np.repeat(np.arange(len(texts)), word_counts)
        terms = term_ids[indices]
        pairs, counts = np.unique((text_indices << 32 | terms)[terms >= 0], return_counts=True)
        # A stop word's term is empty, and does not count.
        is_unknown = (term_ids < 0) & (np.diff(get_buffers(targets)[1]) > 0)
        unknown_counts = np.bincount(text_indices[is_unknown[indices]], minlength=len(texts))
        return Matches(
            np.searchsorted(pairs >> 32, np.arange(len(texts) + 1)), pairs & 0xFFFFFFFF, counts, unknown_counts
        )

    def get_collection_frequencies(self, terms: np.ndarray) -> np.ndarray:
        """Return the collection frequency of each of `terms`."""
        distinct_terms, indices = np.unique(terms, return_inverse=True)
        ranges = zip(self.offsets[distinct_terms].tolist(), self.offsets[distinct_terms + 1].tolist(), strict=True)
        return np.array([self.counts[start:end].sum(dtype=np.int64) for start, end in ranges], np.int64)[indices]


def find_strings(sorted_strings: pa.Array, targets: pa.Array) -> np.ndarray:
    """Return the index of each of `targets` in `sorted_strings`, which is in byte order, or -1 if it is absent."""
    indices = np.empty(len(targets), np.int64)
    _binary_search(*get_buffers(sorted_strings), *get_buffers(targets), indices)
    return indices


@compile_kernel
def _binary_search(
    data: np.ndarray, offsets: np.ndarray, target_data: np.ndarray, target_offsets: np.ndarray, indices: np.ndarray
) -> None:
    for target_index in range(len(indices)):
        indices[target_index] = -1
        low, high = 0, len(offsets) - 1
        while low < high:
            middle = (low + high) >> 1
            target_offset, target_end = target_offsets[target_index], target_offsets[target_index + 1]
            probe_offset, probe_end = offsets[middle], offsets[middle + 1]
            while (
                target_offset < target_end
                and probe_offset < probe_end
                and target_data[target_offset] == data[probe_offset]
            ):
                target_offset += 1
                probe_offset += 1
            if target_offset == target_end and probe_offset == probe_end:
                indices[target_index] = middle
                break
            if target_offset == target_end or (
                probe_offset < probe_end and target_data[target_offset] < data[probe_offset]
            ):
                high = middle
            else:
                low = middle + 1
