"""The argument parser."""

from argparse import SUPPRESS, ArgumentParser
from importlib import import_module
from typing import NoReturn

from lcerank.cli import commands
from lcerank.version import __version__


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"lcerank: error: {message}. See {self.prog} --help.\n")


def build_parser() -> ArgumentParser:
    """Return the parser. An omitted flag is absent from the result, so defaults are defined only in the library."""
    parser = _Parser(
        prog="lcerank",
        description="Train and run cross-encoder rerankers with Localized Contrastive Estimation.",
        epilog="Start with: lcerank demo -o out/demo",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"lcerank {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands.COMMAND_NAMES:
        command = import_module(f"{commands.__name__}.{name}")
        help = command.__doc__
        subparser = subparsers.add_parser(
            name, help=help, description=help, argument_default=SUPPRESS, allow_abbrev=False
        )
        subparser.set_defaults(command=command.run_command)
        command.add_arguments(subparser)
    return parser
