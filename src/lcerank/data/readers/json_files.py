"""JSON Lines, JSON arrays and single JSON objects, parsed one record at a time."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from lcerank.data.readers.columns import ColumnSchema, Rows
from lcerank.data.readers.frames import read_mapping_rows
from lcerank.data.readers.text_files import MAX_CHARACTERS, TextFileReader, create_line_error, get_suffix, quote_excerpt
from lcerank.text import sanitize_text

_FILE_START = re.compile(r'\s*+(\{\s*+("|\}|$)|\[[\s\ufeff]*+(\{|\[|\]|$))')
_SEPARATOR = re.compile(r"[\s\ufeff,]*+")
_UNTERMINATED_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# A number keeps its spelling, because it may be an id. Streaming parsers such as ijson normalise it.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def is_json(reader: TextFileReader) -> bool:
    return bool(_FILE_START.match(reader.head)) or get_suffix(reader.path) in (".json", ".jsonl", ".ndjson")


def read_json_rows(reader: TextFileReader, schema: ColumnSchema, is_record: Callable[[dict[str, Any]], object]) -> Rows:
    """Yield one row per record. A file with a single object is a table of records, unless `is_record` accepts it."""
    values = _parse_values(reader)
    first_values = list(islice(values, 2))
    root = first_values[0][1] if len(first_values) == 1 else None
    if isinstance(root, dict) and not is_record(root) and (rows := _extract_rows(root, reader, schema)):
        yield from ((first_values[0][0], names, cells) for _, names, cells in rows)
        return
    for line_number, value in chain(first_values, values):
        if not isinstance(value, dict):
            problem = f"a record is not a JSON object, {{...}}. Use {schema.expected}."
            raise create_line_error(reader.path, line_number, problem)
        yield line_number, tuple(value), tuple(value.values())


def _extract_rows(root: dict[str, Any], reader: TextFileReader, schema: ColumnSchema) -> Rows | None:
    """Return the rows inside a file's only object, `root`, or None if `root` is itself a record."""
    if schema.has_required_columns(list(root)) and all(
        isinstance(column, dict) for column in root.values()
    ):  # pandas' default.
        index = next(iter(root.values()))
        return ((0, tuple(root), [column.get(key) for column in root.values()]) for key in index)
    if any(map(schema.is_known_name, root)) and not all(isinstance(column, list) for column in root.values()):
        return None
    lists = [value for value in root.values() if isinstance(value, list) and value]
    if len(lists) == 1 and all(isinstance(record, dict) for record in lists[0]):
        return ((0, tuple(record), tuple(record.values())) for record in lists[0])
    return read_mapping_rows(str(reader.path), root, schema) if get_suffix(reader.path) == ".json" else None


def _parse_values(reader: TextFileReader) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value, or each element of a top-level array, with the number of its first line."""
    chunks = reader.iterate_chunks()
    buffer, offset, line_number, in_array = "", 0, 1, False
    while True:
        start = _SEPARATOR.match(buffer, offset).end()  # type: ignore[union-attr]
        line_number += buffer.count("\n", offset, start)
        if start == len(buffer):
            buffer, offset = next(chunks, ""), 0
            if not buffer:
                break
        elif buffer[start] == "[]"[in_array]:
            offset, in_array = start + 1, not in_array
        else:
            try:
                value, offset = _DECODER.raw_decode(buffer, start)
                if _SURROGATE_ESCAPE.search(buffer, start, offset):  # A lone surrogate is valid JSON but not Unicode.
                    value = json.loads(sanitize_text(json.dumps(value, ensure_ascii=False)))
            except RecursionError:
                problem = "the record is nested too deeply. Use flat records."
                raise create_line_error(reader.path, line_number, problem) from None
            except json.JSONDecodeError as error:
                buffer, offset = _extend_buffer(reader, line_number, error, start, chunks), 0
                continue
            yield line_number, value
            line_number += buffer.count("\n", start, offset)
    if in_array:
        problem = "the JSON array does not end. The file is truncated: download it again."
        raise create_line_error(reader.path, line_number, problem)


def _extend_buffer(
    reader: TextFileReader, line_number: int, error: json.JSONDecodeError, start: int, chunks: Iterator[str]
) -> str:
    """Return the record at `start` of `error.doc` with more `chunks` appended, or raise if that cannot resolve `error`.

    The buffer doubles, so a long record is parsed a logarithmic number of times.
    """
    # A .json file may be an entire data set in one object. SQuAD 2.0's training set has 42 million characters.
    max_length = MAX_CHARACTERS * (2 if get_suffix(reader.path) == ".json" else 1)
    buffer, parsed_length = error.doc[start:], len(error.doc) - start
    if error.pos > len(error.doc) - 20 or _UNTERMINATED_STRING.match(error.doc, error.pos):
        if parsed_length > max_length:
            problem = f"the record has over {max_length:,} characters. Write one record per line, as JSON Lines."
            raise create_line_error(reader.path, line_number, problem) from None
        while len(buffer) <= min(2 * parsed_length, max_length) and (chunk := next(chunks, "")):
            buffer += chunk
    if len(buffer) > parsed_length:
        return buffer
    line_offset = error.doc.count("\n", start, error.pos)
    location = f", on line {line_number + line_offset}" if line_offset else ""
    context = quote_excerpt(error.doc[max(start, error.pos - 30) : error.pos + 30])
    problem = f"not JSON ({error.msg}{location}, near {context}). Correct the record, or remove it."
    raise create_line_error(reader.path, line_number, problem) from None
