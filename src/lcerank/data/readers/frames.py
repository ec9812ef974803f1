"""Reads in-memory tables: data frames, Hugging Face datasets, Arrow tables, dictionaries and lists of them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, time
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from lcerank.data.readers.columns import ColumnSchema, Roles, Rows
from lcerank.errors import InputError
from lcerank.text import sanitize_text

NESTED = (list, tuple, np.ndarray, Mapping, bytes)

_BATCH_ROWS = 1024
_AMBIGUOUS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_COMMA_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_OTHER_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}([.\s]\d{3})+,\d+")


def convert_to_text(value: Any) -> str:
    """Serialize the scalar `value` as in a text file. Data frames store null as NaN, and then 7 as 7.0."""
    if isinstance(value, str):
        return sanitize_text(str(value))
    if value is None or (isinstance(value, Real) and value != value):
        return ""
    if isinstance(value, float | np.floating) and abs(float(value)) < 2**53 and value % 1 == 0:
        return str(int(value))
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return str(value)


def parse_number(cell: str) -> float:
    """Return the number in `cell`, or NaN. A decimal comma and digit grouping are accepted, but 1,200 is ambiguous."""
    if "," not in cell:
        text = cell
    elif _AMBIGUOUS_COMMA.fullmatch(cell := cell.strip()):
        return math.nan
    elif _COMMA_GROUPS.fullmatch(cell):
        text = cell.replace(",", "")
    else:
        text = (re.sub(r"[.\s]", "", cell) if _OTHER_GROUPS.fullmatch(cell) else cell).replace(",", ".")
    try:
        return float(text)
    except ValueError:
        return math.nan


def read_object_rows(name: str, table: Any, schema: ColumnSchema) -> Rows:
    if isinstance(table, Mapping):
        return read_mapping_rows(name, table, schema)
    if hasattr(table, "itertuples"):  # pandas, whose columns of mixed types Arrow would refuse.
        table = table.reset_index() if any(table.index.names) and table.index.name not in table.columns else table
        names, values = tuple(map(str, table.columns)), table.astype(object).where(table.notna(), None)
        return ((row_number, names, row) for row_number, row in enumerate(values.itertuples(False, None), 1))
    if hasattr(table, "with_format"):  # Hugging Face
        return read_batch_rows(table.with_format(None).iter(_BATCH_ROWS))
    if hasattr(table, "__arrow_c_stream__"):
        return read_batch_rows(batch.to_pydict() for batch in _slice_batches(pa.RecordBatchReader.from_stream(table)))
    if not isinstance(table, Iterable):
        raise InputError(f"{name} cannot be read from a {type(table).__name__}. Pass a path or a table.")
    return _read_record_rows(name, table, schema)


def read_batch_rows(batches: Iterable[Mapping[str, list[Any]]]) -> Rows:
    row_number = 0
    for batch in batches:
        names = tuple(map(str, batch))
        for values in zip(*batch.values(), strict=True):
            row_number += 1
            yield row_number, names, values


def read_mapping_rows(name: str, table: Mapping[Any, Any], schema: ColumnSchema) -> Rows:
    """Yield rows from `{id: text}`, `{id: fields}`, `{query: {document: grade}}` or `{column: values}`."""
    roles = Roles(schema.mapping_roles)
    if _are_all_lists(table) and any(schema.is_known_name(str(key)) for key in islice(table, 100)):
        if len({len(column) for column in table.values()}) > 1:
            raise InputError(f"{name}: the columns differ in length. Each needs a value for every row.")
        yield from read_batch_rows([table])
        return
    for row_number, (key, value) in enumerate(table.items(), 1):
        if len(roles) == 3 and isinstance(value, Mapping):
            yield from ((row_number, roles, (key, *item)) for item in value.items())
        elif len(roles) == 3:
            raise InputError(f"{name}: {key!r:.60} has no {{document: {roles[2]}}}. Use {schema.expected}.")
        elif isinstance(value, Mapping):
            fields = {str(field): cell for field, cell in value.items()} | {"_id": key}
            yield row_number, tuple(fields), tuple(fields.values())
        else:
            yield row_number, roles, (key, value)


def _are_all_lists(table: Mapping[Any, Any]) -> bool:
    return all(isinstance(column, list | tuple | np.ndarray) for column in table.values())


def _slice_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (batch.slice(start, _BATCH_ROWS) for batch in batches for start in range(0, len(batch), _BATCH_ROWS))


def _read_record_rows(name: str, records: Iterable[Any], schema: ColumnSchema) -> Rows:
    for row_number, record in enumerate(records, 1):
        fields = record._asdict() if hasattr(record, "_asdict") else record
        if isinstance(fields, Mapping):
            yield row_number, tuple(map(str, fields)), tuple(fields.values())
        elif isinstance(fields, tuple | list) and len(fields) == len(schema.mapping_roles):
            yield row_number, Roles(schema.mapping_roles), fields
        else:
            required_names = " and ".join(f'"{role}"' for role in schema.required_roles)
            raise InputError(
                f"{name}, row {row_number}: it has no named fields. Pass dictionaries with {required_names}."
            )
