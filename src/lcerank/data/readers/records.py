"""Reads any source as records: dictionaries from a role or column name to its text."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from lcerank.config.data import Columns
from lcerank.data.readers import directories
from lcerank.data.readers.binary_tables import read_parquet_rows, read_sheet_rows, split_sheet_name
from lcerank.data.readers.cells import LISTS, Samples, expand_row, find_serialized_columns, group_by_column, take_sample
from lcerank.data.readers.column_names import normalize_name
from lcerank.data.readers.columns import NONE, ColumnSchema, Header, Roles, Rows
from lcerank.data.readers.frames import NESTED, convert_to_text, read_object_rows
from lcerank.data.readers.named_datasets import is_dataset_name, read_dataset_rows
from lcerank.data.readers.registry import flatten_rows, is_trec_text, read_text_rows
from lcerank.data.readers.roles import assign_roles, describe_columns, format_column_flag
from lcerank.data.readers.summary import TableSummary, get_current_scope
from lcerank.data.readers.text_files import TextFileReader, get_suffix
from lcerank.errors import InputError
from lcerank.storage.artifacts import StrPath
from lcerank.text import sanitize_text

Record = dict[str, str]
Source = StrPath | Mapping[Any, Any] | Iterable[Any]  # A path, an ir_datasets name, or an in-memory table.

_Indices = tuple[tuple[str, int], ...]  # Each key of a record, and the index of its value in a row.

_MAX_FIELDS = 256
_MAX_EXAMPLE_LENGTH = 200
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNSUPPORTED_SUFFIX_REMEDIES = {
    **dict.fromkeys((".xls", ".ods", ".numbers"), "Save it as xlsx or CSV"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z"), "Unpack it"),
    **dict.fromkeys((".pdf", ".doc", ".docx"), "Convert it to text, and pass the directory of text files"),
    **dict.fromkeys((".pkl", ".pickle"), "A pickle can run code: save the table as Parquet"),
}


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


class Records:
    """The records of a source, to be read once. `create_error` names the location of the last record that was yielded.

    A record has a key for each role of the source, and one for each unread column, under its own name. `summary`
    describes what has been read so far. `default_name` names a source that is not a path.
    """

    def __init__(self, source: Source, schema: ColumnSchema, columns: Columns | None, default_name: str) -> None:
        self.name = str(source) if is_path(source) else default_name
        self.schema = schema.apply_options(columns)
        self.summary = TableSummary(self.name, schema.kind)
        self.has_column_names = False
        self._source: Any = source
        self._location, self.line_number = f"{self.name}, line", 0
        self._seen_keys: set[str] = set()
        self._text = (
            _open_text_file(str(source), self.schema) if is_path(source) and not is_dataset_name(source) else None
        )
        self._scope = get_current_scope()
        self.flag_errors = self._scope.flag_errors if self._scope else {}
        if self._scope:
            self._scope.summary.tables.append(self.summary)

    def get_trec_text(self) -> TextFileReader | None:
        """Return the file if it is text with no header or other sign of a table, which leaves TREC's syntax."""
        return self._text if self._text and is_trec_text(self._text, self.schema) else None

    def create_error(self, problem: str, number: int | None = None) -> InputError:
        return InputError(f"{self._location} {number or self.line_number}: {problem}")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # A label table may list a query that has no documents yet, and `read_qrels` checks that case.
        id_roles = [role for role in self.schema.required_roles if role.endswith("id") and self.schema.kind != "qrels"]
        summary, is_in_memory = self.summary, not is_path(self._source)
        for location, table_rows in self._read_tables():
            self._location = location
            rows, get_indices = self._sample_table(flatten_rows(self._location, table_rows, self.schema))
            previous_names = None
            indices: _Indices = ()
            for self.line_number, names, values in rows:
                if names is not previous_names:
                    previous_names, indices = names, get_indices(names)
                record: dict[str, Any] = {}
                for key, index in indices:
                    value = values[index]
                    if type(value) is not str:
                        value = self._convert_value(key, value)
                    elif is_in_memory and not value.isascii():  # Text that was decoded from a file is already valid.
                        value = sanitize_text(value)
                    if value is not None:
                        record[key] = value
                for role in id_roles:
                    if record.get(role) == "":
                        raise self.create_error(
                            f"the {role.replace('_', ' ')} is empty. Fill it in, or remove the row."
                        )
                if not summary.row_count:
                    summary.example = {role: _format_example(record[role]) for role in summary.roles if role in record}
                summary.row_count += 1
                yield record
        if self._scope is None:
            for error in filter(None, self.flag_errors.values()):
                raise error

    def _sample_table(self, rows: Rows) -> tuple[Rows, Callable[[tuple[str, ...]], _Indices]]:
        """Return `rows` with nested values expanded, and a function from a row's column names to each key's index."""
        schema, sample = self.schema, take_sample(rows)
        if schema.kind != "results" and not (sample and isinstance(sample[0][1], Roles) and schema.kind != "examples"):
            samples = group_by_column(sample)
            serialized_columns = find_serialized_columns(samples, schema)
            has_objects = any(isinstance(value, Mapping) for values in samples.values() for value in values)
            if schema.kind == "documents":  # A document's other columns are stored unchanged.
                serialized_columns, has_objects = {*filter(schema.is_known_name, serialized_columns)}, False
            if serialized_columns or has_objects:
                sample = [expand_row(row, serialized_columns, schema) for row in sample]
                rows = (expand_row(row, serialized_columns, schema) for row in rows)
        get_indices = lru_cache(256, typed=True)(partial(self._find_indices, group_by_column(sample)))
        for self.line_number, names, _ in sample:  # So that `summary.roles` has the keys that the first record lacks.
            get_indices(names)
        return chain(sample, rows), get_indices

    def _find_indices(self, samples: Samples, names: tuple[str, ...]) -> _Indices:
        schema, summary = self.schema, self.summary
        if isinstance(names, Roles):
            roles = {role: index for index, role in enumerate(names) if role}
            names = tuple(f"column {index + 1}" for index in range(len(names)))
        else:
            self.has_column_names = True
            line_number = names.line_number if isinstance(names, Header) else None
            try:
                roles = assign_roles(schema, names, samples)
            except InputError as error:
                raise type(error)(*self.create_error(str(error), line_number).args) from None
            self._check_flags(names, roles, line_number)
        if self._seen_keys and (schema.optional_role in roles) != (schema.optional_role in self._seen_keys):
            raise self.create_error(f"only some records have the {schema.optional_role}. Add it to all.")
        grade_name = names[roles["grade"]] if "grade" in roles else None
        if grade_name and normalize_name(grade_name) != normalize_name(
            first_name := summary.roles.get("grade", grade_name)
        ):
            raise self.create_error(
                f"the grade could be {first_name!r} or {grade_name!r}. Name one with --grade-column."
            )
        unread = {name.strip(): index for index, name in enumerate(names) if index not in roles.values()}
        unread.pop("", None)
        summary.roles = {role: names[index] for role, index in roles.items()} | summary.roles
        summary.unread_columns = [*dict.fromkeys([*summary.unread_columns, *unread])]
        if not self.has_column_names and schema.kind != "examples":
            unread = {}
        elif schema.kind == "documents" and "title" in roles and not schema.is_known_name(names[roles["title"]]):
            unread[names[roles["title"]]] = roles["title"]  # A recipe's `fields` may use the column's own name.
        indices = roles | {name: index for name, index in unread.items() if name not in schema.names}
        self._seen_keys |= {*indices}
        if len(self._seen_keys) > _MAX_FIELDS:
            raise self.create_error(f"the records have over {_MAX_FIELDS} different fields. Remove unused fields.")
        return tuple(indices.items())

    def _check_flags(self, names: tuple[str, ...], roles: dict[str, int], line_number: int | None) -> None:
        """Refuse a column flag that matches none of `names`; in a read scope, only if it matches no other input."""
        for role, user_name in self.schema.user_columns.items():
            if role.endswith("id") or user_name == NONE or user_name.isdecimal():  # May apply to another input.
                continue
            error = self.create_error(
                f"no column is {user_name!r}. {describe_columns(names)} Correct {format_column_flag(role)}.",
                line_number,
            )
            if role in roles and normalize_name(names[roles[role]]) == normalize_name(user_name):
                self.flag_errors[role] = None
            else:
                self.flag_errors.setdefault(role, error)

    def _convert_value(self, key: str, value: Any) -> Any:
        """Return `value` as text, as it is where the schema takes lists and objects, or None to omit it."""
        if not isinstance(value, NESTED):
            return convert_to_text(value)
        kind = self.schema.kind
        if kind in ("examples", "qrels") and key not in ("query_id", "split"):
            return value
        if kind == "documents" and key == "text" and isinstance(value, LISTS) and all(map(_is_paragraph, value)):
            return sanitize_text("\n".join(value))
        if key in self.schema.names:
            raise self.create_error(f"the {key.replace('_', ' ')} is a {type(value).__name__}. Make it a string.")
        return None

    def _read_tables(self) -> Iterator[tuple[str, Rows]]:
        source, schema = self._source, self.schema
        if not is_path(source):
            yield f"{self.name}, row", read_object_rows(self.name, source, schema)
        elif is_dataset_name(source):
            yield f"{source}, item", read_dataset_rows(source, schema)
        elif Path(source).is_dir():
            yield from _read_directory(Path(source), schema)
        else:
            yield _read_file(source, self._text, schema)


def _format_example(value: Any) -> str:
    """Return the start of `value`, or of its first item if it is a list."""
    return convert_to_text(value[0] if isinstance(value, LISTS) and len(value) else value)[:_MAX_EXAMPLE_LENGTH]


def _is_paragraph(value: object) -> bool:
    return isinstance(value, str) and not value.isdecimal()  # The JSON reader keeps a token id as its digits.


def _open_text_file(path: StrPath, schema: ColumnSchema) -> TextFileReader | None:
    """Open `path` as text, or return None if it is a directory, a workbook or a Parquet file."""
    suffix = get_suffix(split_sheet_name(path)[0])
    if Path(path).is_dir() or suffix in (*_WORKBOOK_SUFFIXES, ".parquet"):
        return None
    if suffix in _UNSUPPORTED_SUFFIX_REMEDIES:
        raise InputError(f"{path}: {suffix} files are not supported. {_UNSUPPORTED_SUFFIX_REMEDIES[suffix]}.")
    text = TextFileReader(path)
    if not text.head.strip():
        raise InputError(f"{path} is empty. Use {schema.expected}.")
    return text


def _read_file(path: StrPath, text: TextFileReader | None, schema: ColumnSchema) -> tuple[str, Rows]:
    if text is None:
        return f"{path}, row", read_parquet_rows(path) if get_suffix(path) == ".parquet" else read_sheet_rows(
            path, schema
        )
    return f"{path}, line", read_text_rows(text, schema)


def _read_directory(directory: Path, schema: ColumnSchema) -> Iterator[tuple[str, Rows]]:
    if schema.kind == "documents":
        corpus_files = directories.find_corpus_files(directory)
        files = corpus_files or directories.list_document_files(directory)
        if not files:
            raise InputError(f"{directory} has no corpus.jsonl, and no text, Markdown or table files. Check the path.")
        if not corpus_files and get_suffix(files[0]) in directories.TEXT_SUFFIXES:
            return iter([(f"{directory}, file", directories.read_text_file_rows(directory, files))])
    elif schema.kind != "queries" or not (files := directories.find_files(directory, "queries")):
        raise InputError(f"{directory} is a directory. Name a file: {schema.expected}.")
    return (_read_file(path, _open_text_file(path, schema), schema) for path in files)
