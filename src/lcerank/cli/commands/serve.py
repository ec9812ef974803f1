"""Serve a reranker on the routes of Cohere, Jina and text-embeddings-inference, and search with an index."""

from argparse import ArgumentParser
from typing import Any

import lcerank
from lcerank.cli.first_stage import resolve_engine
from lcerank.cli.options import add_settings
from lcerank.cli.pipeline import add_pipeline
from lcerank.config.server import ServerConfig


def add_arguments(parser: ArgumentParser) -> None:
    help = "a model directory or a Hugging Face name, several for an ensemble, or fit's output to search it too"
    parser.add_argument("models", metavar="MODEL", nargs="+", help=help)
    add_pipeline(parser)
    add_settings(parser.add_argument_group("server"), ServerConfig())


def run_command(models: list[str], **arguments: Any) -> None:
    lcerank.serve(models if len(models) > 1 else models[0], **resolve_engine(arguments))
