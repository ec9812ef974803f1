"""Rerank the top results of a run with a reranker or an ensemble."""

from argparse import ArgumentParser
from contextlib import ExitStack
from typing import Any

import lcerank
from lcerank.cli.inputs import add_columns, add_inputs
from lcerank.cli.options import add_run_output, pop_run_writer
from lcerank.cli.pipeline import add_reranking
from lcerank.config.data import ReadOptions
from lcerank.config.settings import pop_keywords


def add_arguments(parser: ArgumentParser) -> None:
    help = "a model directory or a Hugging Face name; several make an ensemble"
    parser.add_argument("models", metavar="MODEL", nargs="+", help=help)
    add_inputs(parser, "run", "corpus", "queries", required=True)
    add_run_output(parser)
    add_reranking(parser)
    parser.add_argument("--adaptive", action="store_true", help="use early exits; requires a model from fit")
    add_columns(parser, "id", "text", "title", "query_id", "query", "score", "rank")


def run_command(models: list[str], run: str, corpus: str, queries: str, **arguments: Any) -> None:
    from lcerank.storage.resume import open_resume_directory

    output, read_options = arguments.get("output"), ReadOptions.pop_from(arguments)
    write_output = pop_run_writer(arguments)
    rerank_keywords = pop_keywords(arguments, "depth", "blend", "adaptive", "first_stage")
    query_texts, documents = lcerank.read_queries(queries, read_options), lcerank.Corpus.read(corpus, read_options)
    candidates = lcerank.Run.read(run, read_options).bind(documents)
    reranker = lcerank.Reranker.load(models if len(models) > 1 else models[0], **arguments)

    from lcerank.reranking.reranker import PAIRS_PER_BLOCK

    with ExitStack() as stack:
        if output and len(candidates.docs) > PAIRS_PER_BLOCK:
            fingerprints = reranker.fingerprint, documents.fingerprint, candidates.fingerprint
            job_key = [*fingerprints, query_texts, rerank_keywords]
            rerank_keywords["work"] = stack.enter_context(open_resume_directory(output, job_key))
        write_output(reranker.rerank(candidates, documents, query_texts, **rerank_keywords))
