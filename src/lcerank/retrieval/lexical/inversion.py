"""Builds postings from text columns, with memory use bounded by the vocabulary size.

Each block of documents is inverted into its own file. The files are then merged, one range of terms at a time.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcerank import progress
from lcerank.data import ragged
from lcerank.data.arrow_files import map_table, write_table
from lcerank.data.ragged import compute_offsets, concatenate_ranges
from lcerank.errors import InputError
from lcerank.parallel import map_parallel
from lcerank.retrieval.arrays import concatenate_on_disk
from lcerank.retrieval.lexical.analysis import analyse_words
from lcerank.retrieval.lexical.postings import Postings, find_strings
from lcerank.retrieval.lexical.words import split_words
from lcerank.storage.staging import translate_disk_full_error

_BLOCK_BYTES = 4 << 20
_MERGE_CHUNK_POSTINGS = 1 << 24
_MAX_CACHED_WORDS = 1_000_000


class _Block(NamedTuple):
    """The postings of consecutive documents, in the layout of `Postings`."""

    terms: pa.Array
    offsets: np.ndarray
    docs: np.ndarray
    counts: np.ndarray
    lengths: np.ndarray

    def write(self, path: Path) -> None:
        lists = [pa.LargeListArray.from_arrays([0, len(array)], array) for array in self]
        write_table(path, pa.table(lists, names=self._fields))

    @classmethod
    def read(cls, path: Path) -> _Block:
        """Memory-map the block at `path`. A truncated file has no Arrow footer, so it raises `InputError`."""
        terms, *arrays = (column.chunk(0).values for column in map_table(path).columns)
        return cls(terms, *(array.to_numpy() for array in arrays))


class _CachingAnalyser:
    """Calls `analyse_words`, with a bounded cache of recent words."""

    def __init__(self, language: str) -> None:
        self._language = language
        self._term_by_word: dict[str, str] = {}

    def analyse_words(self, words: list[str]) -> list[str]:
        term_by_word = self._term_by_word  # Another thread may replace the dictionary, but never removes a key.
        new_words = [word for word in words if word not in term_by_word]
        term_by_word.update(zip(new_words, analyse_words(new_words, self._language), strict=True))
        if len(term_by_word) > _MAX_CACHED_WORDS:
            self._term_by_word = {}
        return [term_by_word[word] for word in words]


def build_postings(fields: pa.Table, language: str, block_directory: Path, threads: int | None = None) -> Postings:
    """Return the postings of `fields`, a table with one row per document and only text columns.

    Blocks are written to `block_directory`. Those from an interrupted call on the same table are reused.
    """
    byte_offsets = compute_offsets(sum(pc.binary_length(column).to_numpy() + 1 for column in fields.columns))
    analyser, space = _CachingAnalyser(language), pa.scalar(" ", pa.large_string())

    def load_or_invert_block(rows: slice) -> _Block:
        path = block_directory / f"{rows.start}-{rows.stop}.arrow"
        with suppress(InputError):
            return _Block.read(path)
        texts = pc.binary_join_element_wise(*fields[rows].columns, space).combine_chunks()
        with translate_disk_full_error(block_directory):
            _invert_block(texts, rows.start, analyser).write(path)
        return _Block.read(path)

    with progress.show_progress_bar("Indexing", len(fields), "documents") as advance:

        def process_block(rows: slice) -> _Block:
            block = load_or_invert_block(rows)
            advance(len(block.lengths))
            return block

        blocks = map_parallel(process_block, ragged.batch_segments(byte_offsets, _BLOCK_BYTES), threads)
    return _merge_blocks(blocks, threads)


def _invert_block(texts: pa.Array, first_row: int, analyser: _CachingAnalyser) -> _Block:
    from scipy.sparse import csr_array

    words, word_counts = split_words(texts)
    words = words.dictionary_encode()
    terms = pa.array([*analyser.analyse_words(words.dictionary.to_pylist()), ""], pa.large_string()).dictionary_encode()
    order = pc.sort_indices(terms.dictionary).to_numpy()
    columns = order.argsort().astype(np.int32)[terms.indices.to_numpy()][words.indices.to_numpy()]
    row_offsets = compute_offsets(word_counts).astype(np.int32)
    matrix = csr_array((np.ones(len(columns), np.uint32), columns, row_offsets), shape=(len(texts), len(order))).tocsc()
    matrix.sum_duplicates()
    unindexed_count = matrix.indptr[1]  # The empty term sorts first, so column 0 counts the words that have no term.
    word_counts[matrix.indices[:unindexed_count]] -= matrix.data[:unindexed_count]
    docs, counts = matrix.indices[unindexed_count:].astype(np.uint32) + first_row, matrix.data[unindexed_count:]
    counts = counts.astype(np.min_scalar_type(counts.max(initial=0)))
    offsets = matrix.indptr[1:] - unindexed_count
    return _Block(terms.dictionary.take(order[1:]), offsets, docs, counts, word_counts.astype(np.uint32))


def _merge_blocks(blocks: list[_Block], threads: int | None) -> Postings:
    terms = pc.unique(pa.chunked_array([block.terms for block in blocks])).sort()
    all_term_ids = concatenate_on_disk((find_strings(terms, block.terms) for block in blocks), np.int64)
    block_term_ids = np.split(all_term_ids, np.cumsum([len(block.terms) for block in blocks[:-1]], dtype=np.int64))
    document_frequencies = np.zeros(len(terms), np.int64)
    for block, term_ids in zip(blocks, block_term_ids, strict=True):
        document_frequencies[term_ids] += np.diff(block.offsets)
    offsets = compute_offsets(document_frequencies)

    def merge_term_ranges(arrays: list[np.ndarray], dtype: np.dtype) -> Iterator[np.ndarray]:
        for term_range in ragged.batch_segments(offsets, _MERGE_CHUNK_POSTINGS):
            first_term, end_term = term_range.start, term_range.stop
            merged = np.empty(offsets[end_term] - offsets[first_term], dtype)
            cursors = offsets[first_term:end_term] - offsets[first_term]
            # Blocks are in row order, so appending each block's postings keeps every term's rows sorted.
            for block, term_ids, array in zip(blocks, block_term_ids, arrays, strict=True):
                low, high = term_ids.searchsorted([first_term, end_term])
                local_term_ids, block_offsets = term_ids[low:high] - first_term, block.offsets[low : high + 1]
                output_indices = concatenate_ranges(cursors[local_term_ids], np.diff(block_offsets))
                merged[output_indices] = array[block_offsets[0] : block_offsets[-1]]
                cursors[local_term_ids] += np.diff(block_offsets)
            yield merged

    def merge_arrays(arrays: list[np.ndarray]) -> np.ndarray:
        dtype = np.result_type(*{array.dtype for array in arrays})
        return concatenate_on_disk(merge_term_ranges(arrays, dtype), dtype)

    docs, counts = map_parallel(
        merge_arrays, [[block.docs for block in blocks], [block.counts for block in blocks]], threads
    )
    return Postings.from_arrays(terms, offsets, docs, counts, np.concatenate([block.lengths for block in blocks]))
