"""Read and write runs: TREC runs, MS MARCO rankings and tables."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcerank.config.data import Columns
from lcerank.data.ragged import batch_segments, compute_offsets, compute_segment_ids
from lcerank.data.readers.column_names import has_any_word, make_word_set
from lcerank.data.readers.columns import RESULTS
from lcerank.data.readers.frames import parse_number
from lcerank.data.readers.records import Records, Source
from lcerank.data.readers.roles import format_column_flag
from lcerank.data.readers.text_files import TextFileReader, quote_excerpt
from lcerank.data.readers.trec import NUMBER_PATTERN, LineBlock, escape_ids, read_blocks, unescape_ids
from lcerank.errors import InputError

RunArrays = tuple[list[str], np.ndarray, np.ndarray, np.ndarray, pa.Array]
# Line numbers, query ids, document ids, values, and the role of the values: one of `_VALUE_ROLES`.
_ResultBatch = tuple[np.ndarray, pa.Array, pa.Array, np.ndarray, str]

DEFAULT_TAG = "lcerank"  # Written for a run whose retriever is unknown.

_VALUE_ROLES = ("score", "rank", "rank_or_score")
_HEADER_PATTERN = r"^#?(q|query|topic)[-_ ]?(id)?\s(.*\srank|\S+\s+score|.*\srank\s+score\s+[a-z_-]+)$"
_WHITESPACE_REMEDY = "If ids contain spaces, separate the columns with tabs."
_BATCH_SIZE = 1 << 16
_DISTANCE_WORDS = make_word_set("distance dist")
_MIN_CONTRADICTION_RATIO = 9  # Reranking without updating the ranks contradicts them in only about half of the pairs.


def read_run(source: Source, columns: Columns | None = None) -> tuple[RunArrays, str | None]:
    """Return the arguments of `Run.from_arrays`, and the tag if all lines of a TREC run have the same one."""
    records = Records(source, RESULTS, columns, "The run")
    reader = records.get_trec_text()
    tags: set[str] = set()
    batches = [
        (numbers.astype(np.uint32), ids.dictionary_encode(), *others)
        for numbers, ids, *others in (_read_trec_batches(reader, tags) if reader else _read_table_batches(records))
    ]
    if not batches:
        raise InputError(f"{records.name} contains no results. Use {RESULTS.expected}.")
    line_batches, query_batches, doc_batches, value_batches, roles = map(list, zip(*batches, strict=True))
    del batches  # Each column is freed once it is concatenated: a run may have tens of millions of lines.
    docs, doc_ids = _split_dictionary(pa.chunked_array(_pop_all(doc_batches)).dictionary_encode())
    query_indices, query_ids = _split_dictionary(pa.chunked_array(_pop_all(query_batches)).unify_dictionaries())
    line_numbers, values = np.concatenate(_pop_all(line_batches)), np.concatenate(_pop_all(value_batches))
    pa.default_memory_pool().release_unused()
    if reader:
        query_ids, doc_ids = unescape_ids(query_ids), unescape_ids(doc_ids)
    offsets = compute_offsets(np.bincount(query_indices))
    if (query_indices[:-1] > query_indices[1:]).any():
        order = np.argsort(query_indices, kind="stable")
        docs, values, line_numbers = docs[order], values[order], line_numbers[order]

    def reject_duplicates(get_keys: Callable[[slice], np.ndarray], template: str) -> None:
        for first_index, index in _find_duplicates(offsets, get_keys):
            query_id = query_ids[np.searchsorted(offsets, index, "right") - 1].as_py()
            problem = template.format(doc_ids[docs[index]].as_py(), line_numbers[first_index])
            raise records.create_error(f"query {query_id!r} {problem}", line_numbers[index])

    reject_duplicates(docs.__getitem__, "lists document {!r} again, after line {}. Keep one of the two lines.")
    role = roles[0]
    if role == "rank_or_score":
        requested_roles = [name for name in _VALUE_ROLES if name in records.schema.user_columns]
        role = requested_roles[0] if requested_roles else _infer_role(offsets, values)
    if role is None:
        examples = ", ".join(f"{value:g}" for value in values[:3])
        remedy = "Pass --score-column 3 if the highest value is best, or --rank-column 3 if the lowest is."
        raise records.create_error(f"column 3 ({examples}, …) could hold ranks or scores. {remedy}", line_numbers[0])
    if role == "rank":
        values *= -1
        template = "assigns document {!r} the rank of line {}. Make the ranks unique, or pass --score-column."
        reject_duplicates(lambda results: np.unique(values[results], return_inverse=True)[1], template)
    records.summary.row_count = len(docs)
    tag = tags.pop() if len(tags) == 1 and DEFAULT_TAG not in tags else None
    return (query_ids.to_pylist(), offsets, docs, values, doc_ids), tag


def _infer_role(offsets: np.ndarray, values: np.ndarray) -> str | None:
    """Return whether the unnamed `values`, in file order within each query, are ranks or scores; None if ambiguous."""
    starts, same_query = offsets[:-1], np.ones(len(values) - 1, bool)
    same_query[offsets[1:-1] - 1] = False
    has_increase = (same_query & (values[1:] > values[:-1])).any()
    decrease_count = np.count_nonzero(same_query & (values[1:] < values[:-1]))
    minima, maxima = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    # Filtering a ranking leaves gaps, and may remove the first rank of some queries.
    is_rank_like = minima.min() >= 0 and np.mean(minima <= 1) >= 0.5 and (values == np.floor(values)).all()
    if is_rank_like and not decrease_count:
        return "rank"
    if is_rank_like and (maxima - minima + 1 == np.diff(offsets)).all():
        # 3, 2, 1 throughout may be reversed ranks, or scores that were computed from ranks.
        return "rank" if has_increase or decrease_count == 1 else None
    return None if has_increase else "score"


def _pop_all(items: list[Any]) -> list[Any]:
    popped_items = items.copy()
    items.clear()
    return popped_items


def _split_dictionary(encoded: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """Return the concatenated indices and the dictionary of `encoded`."""
    return np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks]), encoded.chunks[-1].dictionary


def _find_duplicates(offsets: np.ndarray, get_keys: Callable[[slice], np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the indices of pairs of results with the same query and the same 32-bit key from `get_keys`."""
    for block in batch_segments(offsets, _BATCH_SIZE):
        results = slice(offsets[block.start], offsets[block.stop])
        keys = compute_segment_ids(offsets[block.start : block.stop + 1]) << 32 | get_keys(results)
        sorted_keys = np.sort(keys)
        for key in sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]:
            yield results.start + np.flatnonzero(keys == key)[:2]


def _read_trec_batches(reader: TextFileReader, tags: set[str]) -> Iterator[_ResultBatch]:
    """Yield the results of each block of lines, and add the values of its tag column to `tags`."""
    header = re.search(_HEADER_PATTERN, reader.head[:10_000], re.IGNORECASE | re.MULTILINE)
    role, first_width = header[0].split()[-1].lower() if header else "rank_or_score", 0
    for block in read_blocks(reader, RESULTS.expected, trec_width=6, header=_HEADER_PATTERN):
        first_width = first_width or block.column_counts[0]
        if first_width == 3:
            block.reject_lines(
                block.column_counts != 3, f"does not have 3 columns, as the first line does. {_WHITESPACE_REMEDY}"
            )
            values = block.parse_floats(2, "rank or score")
            yield block.line_numbers, block.parse_ids(0), block.parse_ids(1), values, role
        else:
            _check_trec_widths(block)
            yield block.line_numbers, block.parse_ids(0), block.parse_ids(2), block.parse_floats(4, "score"), "score"
            tags.update(block.get_column(5).unique().to_pylist() if len(tags) < 2 else ())


def _check_trec_widths(block: LineBlock) -> None:
    block.reject_lines(block.column_counts < 6, f"does not have 6 columns. Use {RESULTS.expected}.")
    # trec_eval ignores columns after the tag. A space in an id also adds one, but shifts a number into the tag column.
    if (block.column_counts > 6).any():
        wide = block.filter_lines(block.column_counts > 6)
        is_numeric = {i: np.asarray(pc.match_substring_regex(wide.get_column(i), NUMBER_PATTERN)) for i in (3, 5)}
        wide.reject_lines(is_numeric[5] | ~is_numeric[3], f"has too many columns. {_WHITESPACE_REMEDY}")


def _read_table_batches(records: Records) -> Iterator[_ResultBatch]:
    for batch in batched(_parse_table_rows(records), _BATCH_SIZE, strict=False):
        line_numbers, query_ids, doc_ids, values, roles = zip(*batch, strict=True)
        query_column, doc_column = pa.array(query_ids, pa.large_string()), pa.array(doc_ids, pa.large_string())
        yield np.array(line_numbers), query_column, doc_column, np.array(values), roles[0]


def _parse_table_rows(records: Records) -> Iterator[tuple[int, str, str, float, str]]:
    """Yield each record's line number, query id, document id, value and the value's role."""
    role, has_decimal_comma, ambiguity_error = None, False, None
    is_distance, order_audit = False, _OrderAudit(records)
    for record in records:
        if role is None:
            role = next((name for name in _VALUE_ROLES if name in record), None)
            rank_name = records.summary.roles.get("rank", "")
            is_distance = role == "rank" and has_any_word(rank_name, _DISTANCE_WORDS | {"score"})
        if role is None or role not in record:
            raise records.create_error(_describe_missing_values(records.summary.unread_columns))
        cell = record[role]
        value = parse_number(cell)
        if "," in cell and not math.isnan(value):
            has_decimal_comma |= "." not in cell[cell.index(",") :] and cell.count(",") == 1
        elif "," in cell:  # 1,200 is a decimal only if another cell in the column has an unambiguous decimal comma.
            problem = f"the comma in {quote_excerpt(cell)} could mark decimals or thousands. Write it as 1.2 or 1200."
            value, ambiguity_error = (
                parse_number(cell.replace(",", ".")),
                ambiguity_error or records.create_error(problem),
            )
        if not math.isfinite(value):
            name = role.replace("_", " ")
            raise records.create_error(
                f"the {name} {quote_excerpt(cell)} is not a finite number. Write it in the form 12.5."
            )
        if role == "score" and "rank" in record:
            order_audit.add_result(record["query_id"], parse_number(record["rank"]), value)
        elif role == "rank" and not is_distance and (value % 1 or value < 0):
            raise records.create_error(
                f"the rank {value} is not an integer, 0 or more. For scores, pass --score-column."
            )
        value, value_role = (-value, "score") if is_distance else (value, role)
        yield records.line_number, record["query_id"], record["id"], value, value_role
    if ambiguity_error and not has_decimal_comma:
        raise ambiguity_error
    order_audit.check_order()


def _describe_missing_values(unread_columns: list[str]) -> str:
    for name in unread_columns:
        if has_any_word(name, _DISTANCE_WORDS):  # Some vector databases also call an inner product a distance.
            return (
                f"the order of the column {quote_excerpt(name)} is unknown. Pass {format_column_flag('rank', name)} if "
                f"the lowest value is best, or {format_column_flag('score', name)} if the highest is."
            )
    return 'no column is named "score" or "rank". Name it with --score-column or --rank-column.'


class _OrderAudit:
    """Detects a table whose scores increase with its ranks, as distances do."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._previous_results: dict[str, tuple[float, float]] = {}
        self._pair_counts: Counter[bool] = Counter()  # Consecutive result pairs, by whether rank and score agree.

    def add_result(self, query_id: str, rank: float, score: float) -> None:
        previous_rank, previous_score = self._previous_results.get(query_id, (rank, score))
        self._previous_results[query_id] = rank, score
        if abs(product := (rank - previous_rank) * (score - previous_score)) > 0:  # False for a tie or a NaN rank.
            self._pair_counts[product < 0] += 1

    def check_order(self) -> None:
        records, roles = self._records, self._records.summary.roles
        is_reversed = self._pair_counts[False] > _MIN_CONTRADICTION_RATIO * self._pair_counts[True]
        if is_reversed and records.has_column_names and "score" not in records.schema.user_columns:
            raise InputError(
                f"{records.name}: the column {quote_excerpt(roles['score'])} increases with the rank, as a distance "
                f"does. Pass {format_column_flag('rank', roles['rank'])} if the lowest rank is best, or "
                f"{format_column_flag('score', roles['score'])} if the highest score is."
            )


def write_run(stream: TextIO, run: RunArrays, tag: str, format: str = "trec") -> None:
    """Write `run`, which is in canonical order, to `stream` in the TREC or the MS MARCO leaderboard `format`."""
    if format not in ("trec", "msmarco"):
        raise InputError(f"`format` must be 'trec' or 'msmarco'; got {format!r}.")
    query_ids, offsets, docs, scores, doc_ids = run
    string = pa.large_string()
    escaped_query_ids = escape_ids(pa.array(query_ids, string), first_column=True)
    escape_dictionary = len(doc_ids) < len(docs)  # Escape whichever is shorter: the distinct ids or the results.
    doc_ids = escape_ids(doc_ids.cast(string)) if escape_dictionary else doc_ids
    literals = ("Q0", "_".join(tag.split() or ["run"]), " ", "\t", "\n")
    q0, tag_column, space, tab, newline = (pa.scalar(literal, string) for literal in literals)
    for block in batch_segments(offsets, _BATCH_SIZE):
        results = slice(offsets[block.start], offsets[block.stop])
        query_indices = compute_segment_ids(offsets[block.start : block.stop + 1])
        query_column, doc_column = escaped_query_ids.take(block.start + query_indices), doc_ids.take(docs[results])
        doc_column = doc_column if escape_dictionary else escape_ids(doc_column.cast(string))
        ranks = pa.array(np.arange(results.start, results.stop) - offsets[block][query_indices] + 1).cast(string)
        if format == "trec":
            score_column = pa.array(_separate_float32_ties(scores[results], query_indices, doc_column)).cast(string)
            lines = pc.binary_join_element_wise(query_column, q0, doc_column, ranks, score_column, tag_column, space)
        else:
            lines = pc.binary_join_element_wise(query_column, doc_column, ranks, tab)
        if len(lines):
            text = pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), newline)[0].as_py()
            print(text, file=stream)


def _separate_float32_ties(scores: np.ndarray, query_indices: np.ndarray, doc_ids: pa.Array) -> np.ndarray:
    """Lower `scores` by the fewest float32 steps that make trec_eval read the results in their current order.

    trec_eval stores scores as float32 and breaks ties by the written `doc_ids`.
    """
    if len(scores) == 0:
        return scores
    clipped = np.clip(scores, -1e38, 1e38)
    bits = clipped.astype(np.float32).view(np.int32).astype(np.int64)
    steps = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # Adjacent floats become adjacent integers.
    is_tie = (scores[:-1] == scores[1:]) & np.asarray(pc.greater(doc_ids[:-1], doc_ids[1:]))
    # Each score must be at least one step below its predecessor unless they tie. With those steps added back, that is
    # a cumulative minimum. Offsetting each query by more than float32's range restarts the minimum at its first result.
    shift = compute_offsets(~is_tie) - (query_indices << 34)
    lowered = np.minimum.accumulate(steps + shift) - shift
    floats = np.copysign(np.abs(lowered).astype(np.int32).view(np.float32), lowered)
    return np.where(lowered == steps, clipped, floats)
