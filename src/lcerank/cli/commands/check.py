"""Diagnose problems in documents, queries and labels before training."""

import json
from argparse import ArgumentParser
from typing import Any

import lcerank
from lcerank.cli.first_stage import add_language, add_retriever, resolve_engine
from lcerank.cli.inputs import add_dataset
from lcerank.cli.options import add_hardware, add_recipe, add_settings
from lcerank.config.recipe import Recipe
from lcerank.text import escape_control_characters


def add_arguments(parser: ArgumentParser) -> None:
    add_dataset(parser)
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON instead of text")
    add_retriever(parser)
    add_language(parser)
    add_recipe(parser)
    add_settings(
        parser, Recipe(), "model", "max_length", "windows", "depth", "relevance_level", "max_eval_queries", "seed"
    )
    add_hardware(parser)


def run_command(as_json: bool = False, **arguments: Any) -> None:
    check = lcerank.check(**resolve_engine(arguments))
    print(json.dumps(check.to_json(), indent=2) if as_json else escape_control_characters(str(check)))
