"""Build a search index."""

from argparse import ArgumentParser
from typing import Any

import lcerank
from lcerank.cli.first_stage import add_language
from lcerank.cli.inputs import add_columns
from lcerank.cli.options import add_output, add_settings
from lcerank.config.data import ReadOptions
from lcerank.config.runtime import DEFAULT_RUNTIME
from lcerank.progress import log_message


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("corpus", metavar="CORPUS", help="documents: a table, TREC SGML, or a directory")
    add_output(parser, "INDEX", "the directory for the index")
    add_language(parser)
    add_settings(parser, DEFAULT_RUNTIME, "threads")
    add_columns(parser, "id", "text", "title", "parent")


def run_command(corpus: str, output: str, overwrite: bool = False, **arguments: Any) -> None:
    from lcerank.retrieval.lexical.analysis import normalize_language
    from lcerank.storage.artifacts import check_output

    check_output(output, "index", overwrite)
    if "language" in arguments:
        normalize_language(arguments["language"])
    documents = lcerank.Corpus.read(corpus, ReadOptions.pop_from(arguments))
    lcerank.Index.build(documents, output=output, overwrite=overwrite, **arguments)
    log_message(f"Indexed {len(documents):,} documents into {output}.")
