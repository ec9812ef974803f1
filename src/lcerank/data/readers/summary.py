"""A record of what was read from each input: the columns' roles, the grades, and what was left unread."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from lcerank.data.readers.text_files import quote_excerpt
from lcerank.errors import InputError
from lcerank.progress import log_message

_MAX_LISTED_ITEMS = 12


@dataclass
class TableSummary:
    """One input. `roles` maps a role to its column, and `example` maps a role to the start of its first value.

    `grade_counts` counts the judgments of each grade. `notes` reports rows that were dropped or merged.
    """

    source: str
    kind: str
    row_count: int = 0
    roles: dict[str, str] = field(default_factory=dict)
    unread_columns: list[str] = field(default_factory=list)
    grade_counts: dict[str, int] = field(default_factory=dict)
    example: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_note(self, note: str) -> None:
        self.notes.append(note)
        log_message(f"{self.source}: {note}")

    def set_grade_counts(self, counts: Mapping[int, int]) -> None:
        self.grade_counts = {str(grade): counts[grade] for grade in sorted(counts, reverse=True)}

    def format_lines(self, include_notes: bool = True) -> list[str]:
        unread_title = "Unread columns" + ", unless --fields names them" * (self.kind == "documents")
        details = {
            "Columns": [f"{role} = {quote_excerpt(name)}" for role, name in self.roles.items()],
            unread_title: [quote_excerpt(name) for name in self.unread_columns],
            "Judgments": [f"{count:,} of grade {grade}" for grade, count in self.grade_counts.items()],
            "Example": [f"{role} = {quote_excerpt(value)}" for role, value in self.example.items()],
        }
        lines = [f"{title}: {_join_items(items)}" for title, items in details.items() if items]
        lines += self.notes * include_notes
        return [f"Read {self.row_count:,} rows of {self.kind} from {self.source}", *(f"  {line}" for line in lines)]


@dataclass
class ReadSummary:
    """All the inputs of one job. `skipped_files` are the files of a corpus directory that were not read."""

    tables: list[TableSummary] = field(default_factory=list)
    skipped_files: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        keys = "source", "kind", "row_count", "roles", "unread_columns", "grade_counts", "example", "notes"
        tables = [{key: getattr(table, key) for key in keys} for table in self.tables]
        return {"tables": tables, "skipped_files": self.skipped_files}

    def format_text(self, include_notes: bool = True) -> str:
        lines = [line for table in self.tables for line in table.format_lines(include_notes)]
        if self.skipped_files:
            lines.append(
                f"Skipped files ({len(self.skipped_files):,}): {_join_items([*map(repr, self.skipped_files)])}"
            )
        return "\n".join(lines)


@dataclass
class ReadScope:
    """Inputs that are read with the same options. A column flag must match a column in at least one of them.

    `flag_errors` has, for each flag's role, the error to raise at the end of the scope, or None once a table matched.
    """

    summary: ReadSummary = field(default_factory=ReadSummary)
    flag_errors: dict[str, InputError | None] = field(default_factory=dict)


_current_scope: ContextVar[ReadScope | None] = ContextVar("read_scope", default=None)


def get_current_scope() -> ReadScope | None:
    return _current_scope.get()


@contextmanager
def open_read_scope() -> Iterator[ReadSummary]:
    """Yield the summary of the inputs that are read inside the block. Raises if a column flag matched none of them.

    A nested block shares the outer one's scope.
    """
    if scope := get_current_scope():
        yield scope.summary
        return
    scope = ReadScope()
    with _current_scope.set(scope):
        yield scope.summary
    for error in filter(None, scope.flag_errors.values()):
        raise error


@contextmanager
def suspend_read_scope() -> Iterator[None]:
    """Keep a trial read out of the summary."""
    with _current_scope.set(ReadScope()):
        yield


def record_skipped_files(paths: Iterable[str]) -> None:
    if scope := get_current_scope():
        scope.summary.skipped_files += paths


def _join_items(items: list[str]) -> str:
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + ", …" * (len(items) > _MAX_LISTED_ITEMS)
