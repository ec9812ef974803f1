"""Flags that select and configure a retriever."""

from argparse import ArgumentParser
from itertools import groupby
from typing import Any

from lcerank.cli.engine import add_engine, pop_engine
from lcerank.cli.options import add_settings
from lcerank.retrieval.registry import DEFAULT_RETRIEVER, RETRIEVER_SPECS, get_retrievers_by_setting, get_spec


def add_retriever(parser: ArgumentParser, add_index_flag: bool = True) -> None:
    help = f"the first stage: {', '.join(spec.name for spec in RETRIEVER_SPECS)} (default: {DEFAULT_RETRIEVER})"
    parser.add_argument("--retriever", metavar="NAME", help=help)
    add_retriever_settings(parser)
    add_engine(parser, add_index_flag)


def add_retriever_settings(parser: ArgumentParser) -> None:
    retrievers_by_setting = get_retrievers_by_setting()
    for retriever_names, setting_names in groupby(retrievers_by_setting, retrievers_by_setting.__getitem__):
        group = parser.add_argument_group(f"settings of the retriever {' or '.join(retriever_names)}")
        add_settings(group, get_spec(retriever_names[0]).config_type(), *setting_names)


def add_language(parser: ArgumentParser) -> None:
    help = "stemming language: a name or an ISO code, such as german or de (default: english)"
    parser.add_argument("--language", metavar="NAME", help=help)


def resolve_engine(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` with any engine settings replaced by an `Engine` under the key `retriever`."""
    engine = pop_engine(arguments)
    return arguments if engine is None else arguments | {"retriever": engine}
