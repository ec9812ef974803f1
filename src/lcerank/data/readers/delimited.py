"""CSV and TSV, as written by spreadsheets and by collections such as MS MARCO."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter

from lcerank.data.readers.columns import ColumnSchema, Rows
from lcerank.data.readers.grid import HEADER_SEARCH_ROWS, NumberedRow, find_header, read_grid_rows
from lcerank.data.readers.text_files import MAX_CHARACTERS, TextFileReader, create_line_error, get_suffix
from lcerank.errors import InputError
from lcerank.storage.artifacts import StrPath

_NumberedLines = Iterator[tuple[int, str]]

_get_line_text = itemgetter(1)
_MAX_COLUMNS = 1 << 14  # Excel's limit.
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_UNCLOSED_CELL = re.compile(r'(?:^|\t)"(?:[^"\t]++|"")*+(?:\t|$)')
_EXCEL_DELIMITER_HINT = re.compile(r'"?sep=([,;|\t])"?\n')


def read_delimited_rows(reader: TextFileReader, schema: ColumnSchema) -> Rows:
    hint, lines = _EXCEL_DELIMITER_HINT.match(reader.head), reader.iterate_lines()
    if hint:
        next(lines)
    delimiter = hint[1] if hint else _detect_delimiter(reader, schema)
    return read_grid_rows(f"{reader.path}, line", _parse_rows(reader.path, lines, delimiter), schema, delimiter != "\t")


def has_header(reader: TextFileReader, schema: ColumnSchema) -> bool:
    rows = _sample_rows(reader, _detect_delimiter(reader, schema))
    header_index = find_header(rows, schema) if any(len(cells) > 1 for cells in rows) else None
    return header_index is not None and len(rows[header_index]) > 1


def split_tsv_line(line: str) -> list[str]:
    """Return the trimmed cells of `line`, without the quotes that spreadsheets and pandas put around a whole cell."""
    cells = [cell.strip() for cell in line.split("\t", _MAX_COLUMNS)]
    if '"' not in line:
        return cells
    return [cell[1:-1].replace('""', '"').strip() if _QUOTED_CELL.fullmatch(cell) else cell for cell in cells]


def _detect_delimiter(reader: TextFileReader, schema: ColumnSchema) -> str:
    """Return the delimiter that yields a header for `schema`.

    Without a header it is a tab or, in a .csv file or a table of ids, the one that yields the most rows of equal width.
    """
    samples = {delimiter: _sample_rows(reader, delimiter) for delimiter in "\t;,|"}
    if all(len(cells) > 1 for cells in samples["\t"]):
        return "\t"
    for delimiter, rows in samples.items():
        if any(len(cells) > 1 and schema.has_required_columns(cells) for cells in rows):
            return delimiter

    def count_equal_width_rows(delimiter: str) -> int:
        return sum(count for width, count in Counter(map(len, samples[delimiter])).most_common(1) if width > 1)

    return "\t" if schema.has_text and get_suffix(reader.path) != ".csv" else max(samples, key=count_equal_width_rows)


def _sample_rows(reader: TextFileReader, delimiter: str) -> list[list[str]]:
    rows, lines = [], enumerate(reader.head.split("\n", 2000)[:2000])
    with suppress(InputError):
        for _, cells in islice(_parse_rows(reader.path, lines, delimiter), HEADER_SEARCH_ROWS):
            rows.append(cells)
    return rows


def _parse_rows(path: StrPath, lines: _NumberedLines, delimiter: str) -> Iterator[NumberedRow]:
    # The csv module's limit is process-wide, and by default below the length of a long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    if delimiter == "\t":
        yield from _parse_tsv_rows(path, lines)
        return
    for line_number, line in filter(_get_line_text, lines):
        if '"' in line:
            cells = _parse_quoted_row(path, line_number, line, lines, delimiter)
        else:  # Passing these lines to csv.reader too would make a corpus about 40% slower to read.
            cells = [cell.strip() for cell in line.split(delimiter, _MAX_COLUMNS)]
        if any(cells):
            yield line_number, cells


def _parse_tsv_rows(path: StrPath, lines: _NumberedLines) -> Iterator[NumberedRow]:
    """Parse TSV, where an unclosed quote at the start of a cell is literal if the next line is a complete row.

    Many MS MARCO texts start with such a quote. Under CSV rules, the following lines would become part of the cell.
    """
    column_count = 0
    lookahead_stack: list[tuple[int, str]] = []

    def iterate_with_lookahead() -> _NumberedLines:
        for numbered_line in lines:
            yield numbered_line
            while lookahead_stack:
                yield lookahead_stack.pop()

    stream = iterate_with_lookahead()
    for line_number, line in filter(_get_line_text, stream):
        cells = split_tsv_line(line)
        if '"' in line and _UNCLOSED_CELL.search(line):
            next_lines = _read_through_nonblank_line(stream)
            lookahead_stack += reversed(next_lines)
            next_cells = split_tsv_line(next_lines[-1][1]) if next_lines and next_lines[-1][1].strip() else cells
            if not (next_cells[0] and len(next_cells) == len(cells) == (column_count or len(cells))):
                cells = _parse_quoted_row(path, line_number, line, stream, "\t")
        if any(cells):
            column_count = len(cells)
            yield line_number, cells


def _read_through_nonblank_line(lines: _NumberedLines) -> list[tuple[int, str]]:
    consumed_lines = []
    for numbered_line in islice(lines, HEADER_SEARCH_ROWS):
        consumed_lines.append(numbered_line)
        if numbered_line[1].strip():
            break
    return consumed_lines


def _parse_quoted_row(path: StrPath, line_number: int, line: str, lines: _NumberedLines, delimiter: str) -> list[str]:
    """Return the trimmed cells of the row that starts with `line`, consuming `lines` while a quote is open."""

    def iterate_row_lines() -> Iterator[str]:
        character_count = delimiter_count = 0
        for _, text in chain([(line_number, line)], lines):
            character_count, delimiter_count = character_count + len(text) + 1, delimiter_count + text.count(delimiter)
            if character_count > MAX_CHARACTERS or delimiter_count > MAX_CHARACTERS >> 4:
                problem = f"the row has over {MAX_CHARACTERS:,} characters, or millions of cells. Check its quotes."
                raise create_line_error(path, line_number, problem)
            yield (trimmed if (trimmed := text.rstrip(" ")).endswith('"') else text) + "\n"

    try:
        cells = next(csv.reader(iterate_row_lines(), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        problem = f'a quote does not close at the end of its cell ({error}). Inside quotes, write a quote twice: "".'
        raise create_line_error(path, line_number, problem) from None
    return [cell.strip() for cell in cells]
