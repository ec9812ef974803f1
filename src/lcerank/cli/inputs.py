"""Flags that name the user's files and say how their tables are read."""

from argparse import Action, ArgumentParser, Namespace
from dataclasses import fields
from typing import Any

from lcerank.cli.options import add_settings
from lcerank.config.data import COLUMN_ROLES, DataConfig
from lcerank.config.settings import format_flag

_INPUT_HELP = {field.name: field.metadata["help"] for field in fields(DataConfig)} | {
    "run": "the first stage's results: a TREC run, an MS MARCO ranking, or a table",
    "dev_run": "the first stage's results for the dev queries",
}


def add_inputs(parser: ArgumentParser, *names: str, required: bool = False) -> None:
    for name in names:
        parser.add_argument(format_flag(name), metavar="FILE", required=required, help=_INPUT_HELP[name])


def add_dataset(parser: ArgumentParser) -> None:
    """Add the dataset and run arguments of `fit`, `check` and `study`."""
    help = "a BEIR directory, an ir_datasets name, or one table of queries and texts; or use --corpus and the rest"
    parser.add_argument("data", metavar="DATA", nargs="?", help=help)
    add_inputs(parser, "corpus", "queries", "qrels", "dev_qrels", "test_qrels")
    parser.add_argument("--run", metavar="FILE", action="append", help="your own first stage's results; repeatable")
    add_columns(parser)


def add_columns(parser: ArgumentParser, *roles: str) -> None:
    """Add the flags of `ReadOptions`, with a flag such as --text-column for each of `roles`, or for every role."""
    group = parser.add_argument_group("reading tables (a column is a name, or a number from 1 if there is no header)")
    for role in roles or COLUMN_ROLES:
        flag, help = format_flag(f"{role}_column"), COLUMN_ROLES[role]
        group.add_argument(flag, dest="columns", action=_StoreColumn, const=role, metavar="NAME", help=help)
    grade_settings = ("grade_map", "grade_threshold") if "grade" in (roles or COLUMN_ROLES) else ()
    add_settings(group, DataConfig(), "ignore_columns", "header", *grade_settings)


class _StoreColumn(Action):
    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None) -> None:
        namespace.columns = (getattr(namespace, "columns", None) or {}) | {self.const: values}
