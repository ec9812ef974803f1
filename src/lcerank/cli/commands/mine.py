"""Collect each query's positives and hard negatives from a run, a retriever or an engine."""

from argparse import ArgumentParser
from typing import Any

import lcerank
from lcerank.cli.first_stage import add_language, add_retriever, resolve_engine
from lcerank.cli.inputs import add_columns, add_inputs
from lcerank.cli.options import add_hardware, add_output, add_settings
from lcerank.config.data import ReadOptions
from lcerank.config.recipe import Recipe
from lcerank.config.settings import pop_keywords
from lcerank.errors import InputError
from lcerank.progress import log_message


def add_arguments(parser: ArgumentParser) -> None:
    add_inputs(parser, "qrels", required=True)
    add_inputs(parser, "corpus", "queries", "run")
    add_output(parser, "GROUPS", "a directory, or query/pos/neg JSON Lines if the name ends in .jsonl or .jsonl.gz")
    add_settings(parser, Recipe(), "depth", "positives", "relevance_level", "seed")
    add_retriever(parser)
    add_language(parser)
    add_hardware(parser)
    add_columns(parser)


def run_command(qrels: str, output: str, overwrite: bool = False, **arguments: Any) -> None:
    from lcerank.data.labels import read_labels
    from lcerank.storage.artifacts import check_output, check_output_file

    is_jsonl = output.lower().endswith((".jsonl", ".jsonl.gz"))
    if is_jsonl:
        check_output_file(output, overwrite)
    else:
        check_output(output, "groups", overwrite)
    arguments = resolve_engine(arguments)
    read_options = ReadOptions.pop_from(arguments)
    run = lcerank.Run.read(arguments.pop("run"), read_options) if "run" in arguments else None
    keywords = pop_keywords(arguments, "corpus", "queries") | {"relevance_level": arguments.get("relevance_level", 1)}
    labels = read_labels(qrels, read_options, runs=[] if run is None else [run], **keywords)
    if labels.corpus is None or not labels.queries:
        missing_flag = "--corpus" if labels.corpus is None else "--queries"
        raise InputError(f"{qrels} contains ids, not texts, so {missing_flag} is required.")
    groups = lcerank.mine(run, labels.get_training_qrels(), labels.corpus, labels.queries, **arguments)
    (groups.write_jsonl if is_jsonl else groups.save)(output, overwrite)
    log_message(f"Wrote the pools of {len(groups):,} queries to {output}.")
