"""Run fit on a code search task made from Python's standard library."""

from argparse import ArgumentParser
from typing import Any

import lcerank
from lcerank.cli.next_command import print_report
from lcerank.cli.options import add_output, add_settings
from lcerank.config.fit import FitConfig
from lcerank.config.runtime import DEFAULT_RUNTIME
from lcerank.workflows.demo import DEMO_RECIPE


def add_arguments(parser: ArgumentParser) -> None:
    add_output(parser, "OUT", "the directory for the dataset, the model, the report and the runs")
    add_settings(parser, DEMO_RECIPE)
    add_settings(parser, FitConfig())
    add_settings(parser, DEFAULT_RUNTIME)


def run_command(**arguments: Any) -> None:
    print_report(lcerank.demo(**arguments))
