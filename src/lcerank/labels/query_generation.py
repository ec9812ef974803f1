"""Synthetic queries: generation from document excerpts, and consistency filtering."""

import re
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from lcerank import distributed, progress
from lcerank.config.labels import QueryGeneratorConfig
from lcerank.data.duplicates import compute_text_hashes, normalize_text
from lcerank.errors import InputError
from lcerank.labels.endpoint_generator import EndpointQueryGenerator
from lcerank.labels.excerpts import sample_excerpts
from lcerank.labels.local_generator import DEFAULT_GENERATOR_MODEL, LocalQueryGenerator
from lcerank.labels.source import LabellingTask, LabelSet, LabelSource, Provenance
from lcerank.nn.hub import get_public_name

_EXCERPT_BATCH_SIZE = 128
_MAX_BM25_RANK = 30
_MIN_QUERY_COUNT = 20
_MAX_QUERY_LENGTH = 300
_PROMPT_REFERENCE_PATTERN = re.compile(
    r"\b(th(e|is) (passage|text|article|document|excerpt|paragraph)|best title|main idea)\b"
)


def generate_queries(task: LabellingTask, config: QueryGeneratorConfig) -> LabelSet:
    """Return synthetic queries, each labelled with the document from which it was generated."""
    corpus = task.corpus
    excerpts = sample_excerpts(corpus, task.max_queries, task.seed)
    texts, rows = [excerpt.text for excerpt in excerpts], np.array([excerpt.row for excerpt in excerpts], np.int64)
    if len(texts) < _MIN_QUERY_COUNT:
        raise InputError(f"The corpus has too little text to generate {_MIN_QUERY_COUNT} queries. Add more documents.")
    with ExitStack() as stack:
        generator = (
            stack.enter_context(closing(EndpointQueryGenerator(config.writer, config.writer_model)))
            if config.writer
            else LocalQueryGenerator(config.writer_model or DEFAULT_GENERATOR_MODEL, texts, task.runtime)
        )
        queries = distributed.once(partial(_generate_in_batches, task, texts, generator))
    indices = filter_queries(task, queries, rows)
    if len(indices) < _MIN_QUERY_COUNT:
        raise InputError(
            f"Only {len(indices):,} of the {len(queries):,} generated queries are usable; the first was "
            f"{queries[0]!r:.80}. Add more documents, use a stronger --writer, or pass --queries."
        )
    note = (
        f"The queries and labels are model-made: {get_public_name(generator.model)} wrote {len(queries):,} queries, "
        f"and {len(indices):,} are kept."
    )
    if len(indices) < len(queries):
        note += " The rest were empty, duplicates, or too vague to retrieve their document."
    doc_ids = corpus.parent_ids.take(corpus.parent_indices[rows]).to_pylist()
    return LabelSet(
        {f"made-{index}": queries[index] for index in indices},
        {f"made-{index}": {doc_ids[index]: 1} for index in indices},
        Provenance(LabelSource.QUERY_GENERATION, (generator.model,)),
        note,
    )


def filter_queries(task: LabellingTask, queries: list[str], rows: np.ndarray) -> list[int]:
    """Return the indices of the self-contained queries that belong to one text and retrieve it with BM25.

    `rows` holds the corpus row from which each query was generated.
    """
    text_hashes, indices_by_query = compute_text_hashes(task.corpus, np.unique(rows)), defaultdict(list)
    for index, query in enumerate(queries):
        indices_by_query[normalize_text(query)].append(index)
    candidates = [
        indices[0]
        for query, indices in indices_by_query.items()
        if 0 < len(query) <= _MAX_QUERY_LENGTH
        and len(set(text_hashes[rows[indices]])) == 1
        and not _PROMPT_REFERENCE_PATTERN.search(query)
    ]
    run = task.search_bm25({str(index): queries[index] for index in candidates}, _MAX_BM25_RANK)
    results = np.split(run.docs, run.offsets[1:])
    return [index for index, retrieved_rows in zip(candidates, results, strict=False) if rows[index] in retrieved_rows]


def _generate_in_batches(
    task: LabellingTask, excerpts: list[str], generator: EndpointQueryGenerator | LocalQueryGenerator
) -> list[str]:
    queries: list[str] = []
    with progress.show_progress_bar("Generating queries", len(excerpts), "queries") as advance:
        for batch in task.iterate_batches(excerpts, _EXCERPT_BATCH_SIZE):
            queries += generator.generate_queries(batch)
            advance(len(batch))
    return queries
