"""Retrieve and rerank for a query, and print the top documents."""

import json
import sys
import textwrap
from argparse import ArgumentParser
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import lcerank
from lcerank.cli.first_stage import resolve_engine
from lcerank.cli.options import parse_positive_integer
from lcerank.cli.pipeline import add_pipeline
from lcerank.config.settings import pop_keywords
from lcerank.progress import log_message
from lcerank.text import escape_control_characters

if TYPE_CHECKING:
    from lcerank.workflows.pipeline import SearchResult

_EXCERPT_WIDTH, _EXCERPT_LINES = 100, 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="fit's output, or a model with --index")
    parser.add_argument("query", metavar="QUERY", nargs="+", help="query text; - reads one query per line from stdin")
    parser.add_argument("-k", type=parse_positive_integer, metavar="N", help="results to print (default: 10)")
    help = "print one line of JSON for each query, with full documents"
    parser.add_argument("--json", dest="as_json", action="store_true", help=help)
    add_pipeline(parser)


def run_command(model: str, query: list[str], as_json: bool = False, **arguments: Any) -> None:
    search_keywords = pop_keywords(arguments, "k")
    pipeline = lcerank.Pipeline.load(model, **resolve_engine(arguments))
    log_message(str(pipeline))
    for text in filter(None, map(str.strip, sys.stdin)) if query == ["-"] else [" ".join(query)]:
        results = pipeline.search(text, **search_keywords)
        if as_json:
            print(json.dumps({"query": text, "results": [asdict(result) for result in results]}), flush=True)
        else:
            listing = "\n".join(map(_format_result, results)) or "The first stage returned no results."
            print(f"\n{_escape_line(text)}\n\n{listing}", flush=True)


def _format_result(result: SearchResult) -> str:
    probability = "" if result.probability is None else f", relevance probability {result.probability:.3f}"
    text = ": ".join(filter(None, (result.fields.get("title"), result.text)))
    excerpt = _escape_line(text[: 2 * _EXCERPT_WIDTH * _EXCERPT_LINES])
    lines = textwrap.wrap(excerpt, _EXCERPT_WIDTH, max_lines=_EXCERPT_LINES, placeholder=" ...")
    heading = f"{result.rank:>3}. {_escape_line(result.id)}  (first-stage rank {result.first_stage_rank}{probability})"
    return "\n     ".join([heading, *lines])


def _escape_line(text: str) -> str:
    """Return `text` on one line, with terminal control characters escaped."""
    return escape_control_characters(" ".join(text.split()))
