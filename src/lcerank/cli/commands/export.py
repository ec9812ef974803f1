"""Export a reranker to ONNX, and verify the exported scores."""

from argparse import ArgumentParser
from typing import Any

import lcerank
from lcerank.cli.options import add_output
from lcerank.progress import log_message


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model directory or a Hugging Face name")
    add_output(parser, "DIR", "the directory for model.onnx, the tokeniser and the model's settings")


def run_command(model: str, output: str, **arguments: Any) -> None:
    max_difference = lcerank.export(model, output, **arguments)
    log_message(f"Wrote {output}. In ONNX Runtime its logits are within {max_difference:.1g} of lcerank's.")
