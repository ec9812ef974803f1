"""Merge runs into one, by reciprocal rank or by weighted scores."""

from argparse import ArgumentParser
from typing import Any

import lcerank
from lcerank.cli.options import add_run_output, parse_numbers, parse_positive_integer, pop_run_writer


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="two or more TREC runs or MS MARCO rankings")
    add_run_output(parser)
    help = "reciprocal ranks, or scores from 0 to 1 (default: scores with --weights or --dev-qrels, else rrf)"
    parser.add_argument("--method", choices=("rrf", "scores"), help=help)
    parser.add_argument("--weights", type=parse_numbers, metavar="W,W", help="a weight for each run (default: equal)")
    parser.add_argument("--dev-qrels", metavar="FILE", help="labels to fit the weights on, instead of --weights")
    parser.add_argument(
        "--depth", type=parse_positive_integer, metavar="N", help="results to read from each run (default: all)"
    )
    parser.add_argument("-k", type=parse_positive_integer, metavar="N", help="results for each query (default: all)")


def run_command(runs: list[str], **arguments: Any) -> None:
    write_output = pop_run_writer(arguments)
    if "dev_qrels" in arguments:
        arguments["dev_qrels"] = lcerank.read_qrels(arguments["dev_qrels"])
    write_output(lcerank.fuse([lcerank.Run.read(path) for path in runs], **arguments))
