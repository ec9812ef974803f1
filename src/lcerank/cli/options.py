"""Flags that several commands share. Each value is passed to the library under its Python keyword."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, _ActionsContainer
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import lcerank
from lcerank.config.runtime import DEFAULT_RUNTIME
from lcerank.config.settings import Config, format_flag
from lcerank.progress import log_message


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a comma-separated list of numbers, such as 0.7,0.3") from None


def add_output(parser: ArgumentParser, metavar: str, help: str, required: bool = True) -> None:
    parser.add_argument("-o", "--output", metavar=metavar, required=required, help=help)
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")


def add_run_output(parser: ArgumentParser) -> None:
    add_output(parser, "RUN", "the run to write (default: standard output)", required=False)
    help = "msmarco is the leaderboard's query, document and rank (default: trec)"
    parser.add_argument("--format", choices=("trec", "msmarco"), help=help)


def add_settings(parser: _ActionsContainer, config: Config, *names: str) -> None:
    """Add flags for the settings `names` of `config`, or for all of them. The help shows `config`'s values."""
    for field in fields(config):
        if names and field.name not in names:
            continue
        constraint, help = field.metadata["constraint"], field.metadata["help"]
        flag, default = format_flag(field.name), getattr(config, field.name)
        options = dict(constraint.argparse_options)
        if default is True:
            flag, help = format_flag(f"no_{field.name}"), f"do not {help}"
            options |= {"action": "store_false", "dest": field.name}
        elif default is not None and default is not False:
            help = f"{help.partition(' (default')[0]} (default: {default})"
        if options.get("type") is int and not constraint.accepts(0):
            options["type"] = parse_positive_integer
        parser.add_argument(flag, help=help, **options)


def add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("--recipe", metavar="FILE|paper", help="a TOML file of settings or a preset; flags override it")


def add_hardware(parser: ArgumentParser) -> None:
    add_settings(parser, DEFAULT_RUNTIME, "device", "threads")


def pop_run_writer(arguments: dict[str, Any]) -> Callable[[lcerank.Run], None]:
    """Remove the output settings from `arguments`, validate the output path, and return a function that writes it."""
    from lcerank.data.readers.run_files import DEFAULT_TAG, write_run
    from lcerank.storage.artifacts import check_output_file

    output, overwrite = arguments.pop("output", None), arguments.pop("overwrite", False)
    run_format = arguments.pop("format", "trec")
    if output is not None:
        check_output_file(output, overwrite)

    def write_output(run: lcerank.Run) -> None:
        if output is None:
            arrays = run.query_ids, run.offsets, run.docs, run.scores, run.doc_ids
            write_run(sys.stdout, arrays, run.tag or DEFAULT_TAG, run_format)
        else:
            run.write(output, overwrite=overwrite, format=run_format)
            log_message(f"Wrote the results of {len(run.query_ids):,} queries to {output}.")

    return write_output
