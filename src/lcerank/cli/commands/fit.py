"""Train a reranker on documents, queries and labels, and test it against the baselines."""

from argparse import ArgumentParser
from typing import Any

import lcerank
from lcerank.cli.first_stage import add_language, add_retriever, resolve_engine
from lcerank.cli.inputs import add_dataset
from lcerank.cli.next_command import print_report
from lcerank.cli.options import add_output, add_recipe, add_settings
from lcerank.config.fit import FitConfig
from lcerank.config.labels import QueryGeneratorConfig
from lcerank.config.recipe import Recipe
from lcerank.config.runtime import DEFAULT_RUNTIME


def add_arguments(parser: ArgumentParser) -> None:
    add_dataset(parser)
    add_output(parser, "OUT", "the directory for the model, the report, the runs and the index")
    add_retriever(parser)
    add_language(parser)
    add_recipe(parser)
    add_settings(parser, Recipe())
    add_settings(parser, FitConfig())
    add_settings(parser, DEFAULT_RUNTIME)
    add_settings(parser.add_argument_group("query generation, for a corpus without queries"), QueryGeneratorConfig())


def run_command(**arguments: Any) -> None:
    print_report(lcerank.fit(**resolve_engine(arguments)))
