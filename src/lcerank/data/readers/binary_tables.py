"""Excel workbooks and Parquet files. Both are compressed, so their expanded size is checked before reading."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from lcerank.data.readers.columns import ColumnSchema, Rows
from lcerank.data.readers.frames import convert_to_text, read_batch_rows
from lcerank.data.readers.grid import HEADER_SEARCH_ROWS, NumberedRow, find_header, read_grid_rows
from lcerank.data.readers.text_files import check_expansion, quote_excerpt, translate_read_errors
from lcerank.errors import InputError
from lcerank.storage.artifacts import StrPath

_MAX_ROWS = 1 << 20  # Excel's limit.
_MAX_COLUMNS = 1024
_MAX_BATCH_ROWS = 256
_MIN_BATCH_ROWS = 16
_BATCH_BYTES = 1 << 27
_CONTROL_ESCAPE = re.compile("_x(00[01][0-9A-F])_")  # How Excel stores control characters.


def split_sheet_name(path: StrPath) -> tuple[str, str | None]:
    """Split a `path` such as "book.xlsx#Sheet" into the file path and the sheet name."""
    match = re.fullmatch(r"(.*\.xls[xm])#(.+)", str(path), re.IGNORECASE)
    return (match[1], match[2]) if match else (str(path), None)


def read_sheet_rows(source: StrPath, schema: ColumnSchema) -> Rows:
    # Not calamine: it allocates the whole rectangle of a sheet, so one stray cell far away aborts the process.
    import openpyxl

    path, sheet_name = split_sheet_name(source)
    with translate_read_errors(path), Path(path).open("rb") as file, _translate_parse_errors(path, "Excel workbook"):
        # zipfile never decompresses more bytes than a member declares.
        check_expansion(
            path, sum(member.file_size for member in zipfile.ZipFile(file).infolist()), _get_file_size(path)
        )
        with warnings.catch_warnings(action="ignore"):  # The warnings concern unread parts, such as styles.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with closing(workbook):
            sheet = _select_sheet(path, {sheet.title: sheet for sheet in workbook.worksheets}, sheet_name, schema)
            yield from read_grid_rows(
                f"{source}, row", _pad_rows(_read_sheet_cells(path, sheet)), schema, expects_header=True
            )


def _select_sheet(path: str, sheets: dict[str, Any], sheet_name: str | None, schema: ColumnSchema) -> Any:
    """Return the sheet `sheet_name`, or else the only one of `sheets` that matches `schema`."""
    if sheet_name is None:
        heads = {
            name: [cells for _, cells in islice(_read_sheet_cells(path, sheets[name]), HEADER_SEARCH_ROWS)]
            for name in sheets
        }
        complete_names = [name for name, head in heads.items() if any(map(schema.has_required_columns, head))]
        names_with_header = [name for name, head in heads.items() if find_header(head, schema) is not None]
        names = (
            complete_names or names_with_header or [name for name, head in heads.items() if head] or list(sheets)[:1]
        )
    else:
        names = [name for name in sheets if name.casefold() == sheet_name.casefold()]
    if len(names) != 1:
        quoted_names = ", ".join(map(quote_excerpt, sheets))
        raise InputError(f"{path} has the sheets {quoted_names}. Name one, as in '{path}#{(names or [*sheets])[0]}'.")
    return sheets[names[0]]


def _read_sheet_cells(path: str, sheet: Any) -> Iterator[NumberedRow]:
    sheet.reset_dimensions()  # Some programs declare a wrong size.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > _MAX_ROWS or (len(values) > _MAX_COLUMNS and any(values[_MAX_COLUMNS:])):
            raise InputError(
                f"{path}, row {number}: a cell lies beyond {_MAX_ROWS:,} rows or {_MAX_COLUMNS:,} columns. Delete it."
            )
        texts = map(convert_to_text, values[:_MAX_COLUMNS])
        cells = [
            _CONTROL_ESCAPE.sub(lambda code: chr(int(code[1], 16)), text).replace("\r\n", "\n").strip()
            for text in texts
        ]
        if any(cells):
            yield number, cells


def _pad_rows(lines: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    """Pad `lines` to equal width, because a sheet does not store trailing empty cells."""
    column_count = 0
    for number, cells in lines:
        column_count = max(column_count, len(cells))
        yield number, cells + [""] * (column_count - len(cells))


def read_parquet_rows(path: StrPath) -> Rows:
    import pyarrow.parquet as pq

    with translate_read_errors(path), Path(path).open("rb") as file, _translate_parse_errors(path, "Parquet file"):
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
        # A row of nulls or repeats takes no bytes in the file, but does in memory.
        check_expansion(path, sum(group.total_byte_size + 8 * group.num_rows for group in groups), _get_file_size(path))
        # Every row may repeat a dictionary's longest value, which only the row group's size bounds.
        max_row_bytes = max((group.total_byte_size for group in groups), default=0)
        batch_size = min(max(_BATCH_BYTES // max(max_row_bytes, 1), _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
        yield from read_batch_rows(_convert_batches(path, parquet.iter_batches(batch_size, use_threads=False)))


def _convert_batches(path: StrPath, batches: Iterator[pa.RecordBatch]) -> Iterator[dict[str, list[Any]]]:
    expanded_bytes, stored_bytes = 0, _get_file_size(path)
    for batch in batches:
        expanded_bytes += batch.nbytes
        check_expansion(path, expanded_bytes, stored_bytes)
        yield batch.to_pydict()


def _get_file_size(path: StrPath) -> int:
    return Path(path).stat().st_size


@contextmanager
def _translate_parse_errors(path: StrPath, format_name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The libraries have no exception class for a corrupt file.
        reason = quote_excerpt(str(error) or type(error).__name__)
        raise InputError(
            f"{path} is not a readable {format_name} ({reason}). Save it again, or correct its name."
        ) from None
