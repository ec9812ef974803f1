"""The registry of input formats. A new format is one module and one entry here."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

from lcerank.data.readers import label_studio, llamaindex, ranklib, sgml, squad
from lcerank.data.readers.columns import ColumnSchema, Rows
from lcerank.data.readers.delimited import has_header, read_delimited_rows
from lcerank.data.readers.json_files import is_json, read_json_rows
from lcerank.data.readers.text_files import TextFileReader, get_suffix
from lcerank.errors import InputError

_UNSPACED_ROW = re.compile(r"\s*+[^\s#,;]++[,;]\S++\n")  # As in a CSV file with another suffix.


class TextFormat(NamedTuple):
    """A file syntax. `matches` may read only the reader's `head` and `path`."""

    matches: Callable[[TextFileReader], bool]
    read_rows: Callable[[TextFileReader, ColumnSchema], Rows]


class NestedFormat(NamedTuple):
    """A structure of nested records, from any source. `matches` receives the first record."""

    name: str
    matches: Callable[[Mapping[str, Any]], bool]
    flatten_record: Callable[[Mapping[str, Any], ColumnSchema], Iterator[dict[str, Any]]]


_TEXT_FORMATS = (
    TextFormat(is_json, lambda reader, schema: read_json_rows(reader, schema, is_record=_find_nested_format)),
    TextFormat(sgml.is_sgml, sgml.read_sgml_rows),
    TextFormat(ranklib.is_ranklib, ranklib.read_ranklib_rows),
)
_NESTED_FORMATS = (
    NestedFormat("SQuAD", squad.is_squad, squad.flatten_record),
    NestedFormat("LlamaIndex", llamaindex.is_llamaindex, llamaindex.flatten_record),
    NestedFormat("Label Studio", label_studio.is_label_studio, label_studio.flatten_record),
)


def read_text_rows(reader: TextFileReader, schema: ColumnSchema) -> Rows:
    """Read `reader` in the first format that matches it, or else as CSV or TSV."""
    return next((entry.read_rows for entry in _TEXT_FORMATS if entry.matches(reader)), read_delimited_rows)(
        reader, schema
    )


def is_trec_text(reader: TextFileReader, schema: ColumnSchema) -> bool:
    """Return whether `reader` has no header and no other format, which leaves TREC's whitespace-separated syntax."""
    if get_suffix(reader.path) == ".csv" or any(entry.matches(reader) for entry in _TEXT_FORMATS):
        return False
    return not _UNSPACED_ROW.match(reader.head) and not has_header(reader, schema)


def flatten_rows(location: str, rows: Rows, schema: ColumnSchema) -> Rows:
    """Return `rows`, flattened if the first is in a nested format. `location` precedes a row number in errors."""
    rows = iter(rows)
    if (first_row := next(rows, None)) is None:
        return rows
    rows = chain([first_row], rows)
    nested_format = _find_nested_format(dict(zip(first_row[1], first_row[2], strict=False)))
    return _flatten_nested_rows(location, rows, schema, nested_format) if nested_format else rows


def _find_nested_format(record: Mapping[str, Any]) -> NestedFormat | None:
    return next((entry for entry in _NESTED_FORMATS if entry.matches(record)), None)


def _flatten_nested_rows(location: str, rows: Rows, schema: ColumnSchema, nested_format: NestedFormat) -> Rows:
    for row_number, names, values in rows:
        try:
            records = list(nested_format.flatten_record(dict(zip(names, values, strict=False)), schema))
        except InputError as error:
            raise InputError(f"{location} {row_number}: {error}") from None
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            problem = f"the key {error} is missing" if isinstance(error, KeyError) else "a value has the wrong type"
            raise InputError(
                f"{location} {row_number}: invalid {nested_format.name} record: {problem}. Export the data again."
            ) from None
        yield from ((row_number, tuple(record), tuple(record.values())) for record in records)
