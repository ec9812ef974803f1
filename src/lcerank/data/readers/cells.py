"""What a table's cells hold: prose, ids, or lists and objects that were serialised into text."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np

from lcerank.data.readers.columns import ColumnSchema, Roles, Row, Rows

LISTS = (list, tuple, np.ndarray)
_EXCEL_ERRORS = (  # A CSV export spells them in the language of the user interface.
    "#N/A #REF! #VALUE! #DIV/0! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR! #FIELD! #BLOCKED! #GETTING_DATA "
    "#NV #BEZUG! #WERT! #ZAHL! #VALEUR! #NOM? #NOMBRE! #N/D #¡REF! #¡VALOR! #¡DIV/0! #¿NOMBRE? #VALOR! #NOME? "
    "#RIF! #VALORE! #N/B #VERW! #WAARDE! #NAAM?"
)
SPREADSHEET_ERRORS = frozenset([*_EXCEL_ERRORS.split(), *(f"Err:{code}" for code in range(501, 541))])
MISSING_VALUES = SPREADSHEET_ERRORS | {"", "-", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>"}
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b.{0,30}")

Samples = Mapping[str, list[Any]]  # The values of each column in a table's first rows.

_MAX_SAMPLE_ROWS = 200
_MAX_SAMPLE_CHARACTERS = 200_000
_MAX_LITERAL_CHARACTERS = 1 << 20  # Python's parser takes about 100 bytes of memory per character.
_MAX_FLATTEN_DEPTH = 3
_MAX_FLATTEN_KEYS = 32
_MIN_PROSE_WORDS = 4
_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY_ITEM = re.compile(rf"{_STRING}|-?\d[\d.]*+|True|False")
_NUMPY_ARRAY = re.compile(rf"\[\s*+(?:(?:{_NUMPY_ITEM.pattern})\s*+)++\]")


def take_sample(rows: Rows) -> list[Row]:
    """Consume and return the first `rows`, up to a row count and a total size."""
    sample, character_count = [], 0
    for row in rows:
        sample.append(row)
        character_count += sum(len(value) for value in row[2] if isinstance(value, str))
        if len(sample) == _MAX_SAMPLE_ROWS or character_count > _MAX_SAMPLE_CHARACTERS:
            break
    return sample


def group_by_column(sample: list[Row]) -> dict[str, list[Any]]:
    samples: dict[str, list[Any]] = {}
    for _, names, values in sample:
        for name, value in zip(names, values, strict=False):
            samples.setdefault(name, []).append(value)
    return samples


def collect_texts(values: Sequence[Any]) -> list[str]:
    """Return the non-empty strings among `values`, and in lists, and the longest string of each object."""
    items = [item for value in values for item in (value if isinstance(value, LISTS) else [value])]
    items = [
        max((field for field in item.values() if isinstance(field, str)), key=len, default="")
        if isinstance(item, Mapping)
        else item
        for item in items
    ]
    return [item for item in items if isinstance(item, str) and item.strip()]


def compute_mean_length(values: Sequence[Any]) -> float:
    return fmean(map(len, collect_texts(values) or [""]))


def is_prose(values: Sequence[Any]) -> bool:
    """Return whether `values` are mostly distinct texts of several words. A CJK character counts as half a word."""
    texts = [text[:500] for text in collect_texts(values) if not DATE.fullmatch(text)]
    word_counts = [len(text.split()) + len(re.findall("[\u3040-\u9fff]", text)) / 2 for text in texts]
    return bool(texts) and fmean(word_counts) >= _MIN_PROSE_WORDS and len({*texts}) >= min(len(texts) / 2, 6)


def parse_literal(cell: str) -> Any:
    """Return the list or object that `cell` spells in JSON, Python or NumPy syntax, or else `cell` itself."""
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy writes no commas, and Python would concatenate the adjacent strings.
    source = f"[{','.join(_NUMPY_ITEM.findall(cell))}]" if _NUMPY_ARRAY.fullmatch(cell) else cell
    if len(source) <= _MAX_LITERAL_CHARACTERS:
        errors = ValueError, TypeError, SyntaxError, MemoryError, RecursionError
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            return value if isinstance(value := ast.literal_eval(source), list | dict) else cell
    return cell


def find_serialized_columns(samples: Samples, schema: ColumnSchema) -> set[str]:
    """Return the columns in which at least half of the cells spell a list or an object.

    An object under a known name, such as "text", is a document that happens to be JSON.
    """
    names = set()
    for name, values in samples.items():
        types = list if schema.is_known_name(name) else (list, dict)
        cells = [value for value in values if isinstance(value, str) and value]
        if cells and 2 * sum(isinstance(parse_literal(cell), types) for cell in cells) >= len(cells):
            names.add(name)
    return names


def expand_row(row: Row, serialized_columns: set[str], schema: ColumnSchema) -> Row:
    """Parse the cells of `serialized_columns`, and replace each nested object by columns named `parent.key`."""
    number, names, values = row
    values = [
        parse_literal(value) if name in serialized_columns and isinstance(value, str) else value
        for name, value in zip(names, values, strict=False)
    ]
    if isinstance(names, Roles) or not any(isinstance(value, Mapping) for value in values):
        return number, names, values
    columns = [
        column for name, value in zip(names, values, strict=True) for column in _flatten_value(name, value, schema)
    ]
    return number, tuple(name for name, _ in columns), [value for _, value in columns]


def _flatten_value(name: str, value: Any, schema: ColumnSchema, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if (
        not isinstance(value, Mapping)
        or depth == _MAX_FLATTEN_DEPTH
        or len(value) > _MAX_FLATTEN_KEYS
        # One query or document, with its id.
        or (schema.is_known_name(name) and not value.keys().isdisjoint(("text", "passage", "query")))
    ):
        yield name, value
    else:
        for key, field in value.items():
            yield from _flatten_value(f"{name}.{key}", field, schema, depth + 1)
