"""Flags of the commands that rerank a first stage's results."""

from argparse import ArgumentParser
from typing import get_args

from lcerank.cli.first_stage import add_retriever
from lcerank.cli.options import add_hardware, add_settings, parse_positive_integer
from lcerank.config.recipe import Recipe, TrainingPrecision


def add_reranking(parser: ArgumentParser) -> None:
    help = "results per query to rerank (default: the depth fitted for this first stage, else 100)"
    parser.add_argument("--depth", type=parse_positive_integer, metavar="N", help=help)
    help = "weight of the first-stage score, from 0 to 1 (default: the blend fitted for this first stage, else 0)"
    parser.add_argument("--blend", type=float, metavar="WEIGHT", help=help)
    help = "assert that the first stage is the one with this tag, for which fit chose the depth and blend"
    parser.add_argument("--first-stage", metavar="TAG", help=help)
    add_settings(parser, Recipe(), "max_length", "windows")
    help = "numeric precision of the model (default: auto, which is never int8)"
    parser.add_argument("--precision", choices=(*get_args(TrainingPrecision), "int8"), help=help)
    add_hardware(parser)


def add_pipeline(parser: ArgumentParser) -> None:
    parser.add_argument("--index", metavar="INDEX", help="an index directory (default: the one in fit's output)")
    add_reranking(parser)
    add_retriever(parser)
