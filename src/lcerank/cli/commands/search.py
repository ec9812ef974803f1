"""Retrieve candidates from an index: lexical, dense or both."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import lcerank
from lcerank.cli.engine import pop_engine
from lcerank.cli.first_stage import add_retriever
from lcerank.cli.inputs import add_columns
from lcerank.cli.options import add_hardware, add_run_output, parse_positive_integer, pop_run_writer
from lcerank.config.data import ReadOptions
from lcerank.config.settings import format_flag, pop_keywords
from lcerank.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    help = "an index directory; with --engine, the name of the engine's index"
    parser.add_argument("index", metavar="INDEX", help=help)
    parser.add_argument("queries", metavar="QUERIES", help="queries: a table, or TREC topics")
    add_run_output(parser)
    add_retriever(parser, add_index_flag=False)
    parser.add_argument("-k", type=parse_positive_integer, metavar="N", help="results for each query (default: 100)")
    parser.add_argument("--qrels", metavar="FILE", help="training labels, for a retriever that learns from them")
    parser.add_argument("--train-queries", metavar="FILE", help="the queries of --qrels (default: QUERIES)")
    parser.add_argument("--seed", type=int, metavar="N", help="random seed for learning from --qrels (default: 0)")
    add_hardware(parser)
    add_columns(parser, "query_id", "query", "id", "text", "title", "grade", "negative", "split")


def run_command(index: str, queries: str, **arguments: Any) -> None:
    from lcerank.data.labels import read_labels
    from lcerank.data.readers.summary import open_read_scope
    from lcerank.retrieval.tags import get_retriever_tag

    write_output = pop_run_writer(arguments)
    read_options, search_keywords = ReadOptions.pop_from(arguments), pop_keywords(arguments, "k")
    engine = pop_engine(arguments, index)
    if engine is not None and (unused := arguments.keys() - {"threads"}):
        raise InputError(f"An engine cannot use {format_flag(min(unused))}: remove that flag.")
    with open_read_scope():
        query_texts = lcerank.read_queries(queries, read_options)
        if "qrels" in arguments:
            # A dataset directory has its own queries, and a pipe cannot be read again.
            default_queries = (
                None if Path(arguments["qrels"]).is_dir() else query_texts if Path(queries).is_fifo() else queries
            )
            train_queries = arguments.get("train_queries", default_queries)
            labels = read_labels(arguments["qrels"], read_options, corpus=index, queries=train_queries)
            arguments |= {"qrels": labels.get_training_qrels(), "train_queries": labels.queries or query_texts}
        elif "train_queries" in arguments:
            arguments["train_queries"] = lcerank.read_queries(arguments["train_queries"], read_options)
    retriever = lcerank.open_index(index, **arguments)[0] if engine is None else engine
    write_output(retriever.search(query_texts, **search_keywords).with_tag(get_retriever_tag(retriever)))
