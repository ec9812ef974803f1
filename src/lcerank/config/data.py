"""Settings that name the input files and say how their tables are read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from lcerank.config.settings import Config, Constraint, declare_setting, require_choice, require_number

COLUMN_ROLES = {
    "id": "a document's id",
    "text": "a document's text",
    "title": "a document's title",
    "parent": "the id of the whole document, in a corpus of chunks",
    "query_id": "a query's id",
    "query": "a query's text",
    "grade": "the document's relevance to the query",
    "negative": "a text that is not relevant to the query",
    "split": "train, dev or test",
    "score": "a result's score in a run: the highest is best",
    "rank": "a result's rank in a run: the lowest is best",
}


def _parse_grade_map(value: Any) -> Any:
    """Convert "Exact=2,Irrelevant=0" to a dictionary. A label may contain commas. Other values are returned as is."""
    if not isinstance(value, str):
        return value
    *parts, remainder = re.split(r"=\s*(-?\d{1,9})\s*(?:,|$)", value)
    labels = [label.strip() for label in parts[::2]]
    if remainder.strip() or any("=" in label for label in labels):
        return value
    return dict(zip(labels, map(int, parts[1::2]), strict=True))


_COLUMNS = Constraint(
    lambda value: isinstance(value, Mapping) and value.keys() <= COLUMN_ROLES.keys(),
    f"a dictionary of column names whose keys are roles: {', '.join(COLUMN_ROLES)}",
)
_GRADE_MAP = Constraint(
    lambda value: isinstance(value, Mapping) and all(isinstance(grade, Integral) for grade in value.values()),
    "a mapping from labels to integers, such as Exact=2,Partial=1,Irrelevant=0",
    {"metavar": "LABEL=N,..."},
    _parse_grade_map,
)
_COLUMN_NAMES = Constraint(
    lambda value: isinstance(value, list | tuple) and all(isinstance(name, str) for name in value),
    "a list of column names",
    {"metavar": "NAME", "action": "append"},
    lambda value: [value] if isinstance(value, str) else value,
)
_SOURCE = Constraint(lambda value: True, "a path or a table", {"metavar": "FILE"})


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Config):
    """Overrides for what the table readers infer. Each applies to the files that have the column or value."""

    columns: Mapping[str, str] | None = declare_setting(None, _COLUMNS, "the column name for each role")
    ignore_columns: list[str] | None = declare_setting(None, _COLUMN_NAMES, "a column that has no role; repeatable")
    header: Literal["yes", "no"] | None = declare_setting(
        None,
        require_choice(Literal["yes", "no"]),
        "whether row 1 is a header, in files without the usual column names (default: inferred)",
    )
    grade_map: Mapping[Any, int] | None = declare_setting(
        None, _GRADE_MAP, "the grade of each label, such as Exact=2,Partial=1,Irrelevant=0"
    )
    grade_threshold: float | None = declare_setting(
        None, require_number(lambda value: True, "such as 0.5"), "numeric labels of X or more are grade 1, the rest 0"
    )

    @staticmethod
    def convert(columns: Columns | None, **overrides: Any) -> ReadOptions:
        """Return the options for a public reader's `columns` argument and its keywords `overrides`."""
        return (columns if isinstance(columns, ReadOptions) else ReadOptions(columns=columns)).replace(**overrides)


Columns = Mapping[str, str] | ReadOptions  # Column names by role, such as {"text": "Description"}, or all options.


@dataclass(frozen=True, kw_only=True)
class DataConfig(ReadOptions):
    """The parts of a dataset, each a path or an in-memory table, and the options with which they are read."""

    corpus: Any = declare_setting(
        None, _SOURCE, "documents: a table (CSV, TSV, xlsx, Parquet, JSON), TREC SGML, or a directory"
    )
    queries: Any = declare_setting(None, _SOURCE, "queries: a table, or TREC topics")
    qrels: Any = declare_setting(None, _SOURCE, "relevance labels: TREC qrels, or a table")
    dev_qrels: Any = declare_setting(None, _SOURCE, "labels of the dev queries, which select the checkpoint")
    test_qrels: Any = declare_setting(None, _SOURCE, "labels of the test queries, which give the final metrics")
