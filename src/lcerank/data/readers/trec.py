"""The syntax that TREC qrels and runs share: whitespace-separated columns, comments and escaped ids."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcerank.data.readers.delimited import split_tsv_line
from lcerank.data.readers.text_files import TextFileReader, create_line_error, quote_excerpt
from lcerank.errors import InputError
from lcerank.storage.artifacts import StrPath

NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"

_MAX_SPLITS = 8


def escape_ids(ids: pa.Array, *, first_column: bool = False) -> pa.Array:
    """Return `ids` without whitespace: a space becomes ␣, and other whitespace becomes ␛ and its code point.

    Percent-encoding would have to rewrite every id that contains %, and those would no longer match the user's own
    qrels under trec_eval. With `first_column`, a leading # is escaped too, because it would start a comment.
    """
    comment = "|^#" if first_column else ""
    pattern = re.compile(r"[\s\x00\ufeff␣␛]" + comment)
    return _substitute_in_ids(
        ids, r"[\pZ\pC␣␛]" + comment, pattern, lambda m: "␣" if m[0] == " " else f"␛{ord(m[0]):04x}"
    )


def unescape_ids(ids: pa.Array) -> pa.Array:
    pattern = re.compile("␣|␛((?!d[89a-f])[0-9a-f]{4})")
    return _substitute_in_ids(ids, "[␣␛]", pattern, lambda match: chr(int(match[1], 16)) if match[1] else " ")


def _substitute_in_ids(
    ids: pa.Array, prefilter: str, pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str]
) -> pa.Array:
    """Apply `pattern.sub` to those `ids` that match `prefilter`, a regular expression that Arrow evaluates faster."""
    mask = pc.match_substring_regex(ids, prefilter)
    new_ids = [pattern.sub(replacement, text) for text in ids.filter(mask).to_pylist()]
    return pc.replace_with_mask(ids, mask, pa.array(new_ids, ids.type)) if new_ids else ids


@dataclass
class LineBlock:
    """Lines of a file, split into columns. `expected_format` describes a valid file, for error messages."""

    path: StrPath
    expected_format: str
    line_numbers: np.ndarray
    lines: pa.Array
    cells: pa.ListArray

    @property
    def column_counts(self) -> np.ndarray:
        return pc.list_value_length(self.cells).to_numpy()

    def filter_lines(self, mask: np.ndarray) -> LineBlock:
        lines, cells = self.lines.filter(mask), self.cells.filter(mask)
        return replace(self, line_numbers=self.line_numbers[mask], lines=lines, cells=cells)

    def get_column(self, index: int) -> pa.Array:
        return self.cells.values.take(self.cells.offsets.to_numpy()[:-1] + index)

    def parse_ids(self, index: int) -> pa.Array:
        column = self.get_column(index)
        self.reject_lines(pc.equal(column, ""), "has an empty id. Fill it in.")
        return column

    def parse_floats(self, index: int, column_name: str) -> np.ndarray:
        column = self.get_column(index)
        problem = f"has a {column_name} that is not a finite number in column {index + 1}. Use {self.expected_format}."
        try:
            values = column.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            self.reject_lines(pc.invert(pc.match_substring_regex(column, NUMBER_PATTERN)), problem)
            raise
        self.reject_lines(~np.isfinite(values), problem)
        return values

    def reject_lines(self, invalid_mask: np.ndarray | pa.Array, problem: str) -> None:
        """Raise an `InputError` that quotes the first line in `invalid_mask`, if there is one."""
        for index in np.flatnonzero(invalid_mask)[:1]:
            message = f"{quote_excerpt(self.lines[index].as_py())} {problem}"
            raise create_line_error(self.path, self.line_numbers[index], message)


def read_blocks(reader: TextFileReader, expected_format: str, trec_width: int, header: str) -> Iterator[LineBlock]:
    """Yield the lines of `reader`, except comments and, if the file starts with one, matches of the regex `header`.

    A line with three, or at least `trec_width`, tab-separated columns is split at tabs, so its ids may contain spaces.
    """
    has_header = re.search(header, reader.head[:10_000], re.IGNORECASE | re.MULTILINE)
    is_empty = True
    for start_line, text in reader.iterate_blocks():
        if '"' in text and "\t" in text:
            text = "\n".join("\t".join(split_tsv_line(line)) for line in text.split("\n"))
        lines = pc.ascii_trim_whitespace(pc.split_pattern(pa.array([text], pa.large_string()), "\n").values)
        tab_counts = pc.count_substring(lines, "\t").to_numpy() if "\t" in text else np.zeros(len(lines))
        skip_mask = pc.binary_length(lines).to_numpy() == 0
        if "#" in text:  # The three-column formats have no comments, and there "#12" is an id.
            skip_mask |= np.where(tab_counts == 2, pc.starts_with(lines, "# "), pc.starts_with(lines, "#"))
        if has_header:
            skip_mask |= np.asarray(pc.match_substring_regex(lines, header, ignore_case=True))
        if not skip_mask.all():
            is_empty = False
            cells = _split_lines(lines, (tab_counts == 2) | (tab_counts + 1 >= trec_width))
            block = LineBlock(reader.path, expected_format, start_line + np.arange(len(lines)), lines, cells)
            yield block.filter_lines(~skip_mask) if skip_mask.any() else block
    if is_empty:
        raise InputError(f"{reader.path} contains only a header or comments. Use {expected_format}.")


def _split_lines(lines: pa.Array, tsv_mask: np.ndarray) -> pa.ListArray:
    """Split the `lines` in `tsv_mask` at tabs, and the others at any whitespace."""
    cells = pc.ascii_split_whitespace(lines, max_splits=_MAX_SPLITS)
    if not tsv_mask.any():
        return cells
    tsv_mask &= ~np.asarray(pc.match_substring(lines, "\t\t"))  # Repeated tabs only align the columns.
    tsv_cells = pc.split_pattern(lines, "\t", max_splits=_MAX_SPLITS)
    tsv_cells = pa.ListArray.from_arrays(tsv_cells.offsets, pc.ascii_trim_whitespace(tsv_cells.values))
    return tsv_cells if tsv_mask.all() else pc.if_else(tsv_mask, tsv_cells, cells)
