"""Test the paper's claims on a collection: every experiment, with intervals and plots."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import lcerank
from lcerank.cli.first_stage import add_language, add_retriever_settings
from lcerank.cli.inputs import add_dataset
from lcerank.cli.options import add_hardware, add_output, add_recipe, add_settings, parse_positive_integer
from lcerank.config.recipe import Recipe
from lcerank.progress import log_message
from lcerank.text import escape_control_characters
from lcerank.workflows.study.design import DEFAULT_RECIPE, EXPERIMENTS, RETRIEVERS


def _parse_group_sizes(text: str) -> list[int]:
    return [parse_positive_integer(part) for part in text.split(",")]


def add_arguments(parser: ArgumentParser) -> None:
    add_dataset(parser)
    add_output(parser, "OUT", "the directory for the report, the runs and the models; existing results are reused")
    help = f"one of {', '.join(EXPERIMENTS)}; repeat it or use commas (default: all)"
    parser.add_argument("--experiment", "--experiments", metavar="NAME", action="append", help=help)
    help = f"a first stage; repeat it or use commas, with the main one last (default: {','.join(RETRIEVERS)})"
    parser.add_argument("--retriever", "--retrievers", metavar="NAME", action="append", help=help)
    parser.add_argument(
        "--seeds", type=parse_positive_integer, metavar="N", help="number of seeds, counting from --seed (default: 3)"
    )
    parser.add_argument(
        "--group-sizes", type=_parse_group_sizes, metavar="N,N", help="sizes for group-size (default: 2,4,6,8)"
    )
    help = "the baseline of model-size (default: a standard model at least twice the size)"
    parser.add_argument("--larger-model", metavar="NAME", help=help)
    help = "an additional backbone for the ensemble; repeatable (default: three seeds of --model)"
    parser.add_argument("--ensemble-model", metavar="NAME", action="append", help=help)
    parser.add_argument("--split", choices=("dev", "test"), help="the queries to report on (default: test)")
    parser.add_argument("--dry-run", action="store_true", help="print the estimated duration and exit")
    add_retriever_settings(parser)
    add_language(parser)
    add_recipe(parser)
    add_settings(parser, Recipe(model=DEFAULT_RECIPE.model))
    add_hardware(parser)


def run_command(**arguments: Any) -> None:
    if study := lcerank.study(**arguments):
        print(escape_control_characters(str(study)))
        log_message(f"The tables and plots are in {Path(arguments['output']) / 'report.html'}.")
