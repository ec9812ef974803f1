"""Time each first stage, and fusion, on a small and a large generated collection.

Documents and queries come from bench.bm25. Document vectors are random (bench.dense times their encoding); queries are
encoded by the model. Tuning uses BM25's top result as each query's positive.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np

from bench.bm25 import generate_documents, generate_query_rounds, load_source_texts
from bench.tables import print_table
from lcerank import Corpus, Index, fuse, progress, tune_bm25
from lcerank.data import Queries

QUERY_COUNT, DIMENSIONS = 500, 384


def measure_cpu_milliseconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """Return the CPU time of one call to `function`, summed over threads."""
    start_time = time.process_time()
    function(*arguments, **options)
    return 1000 * (time.process_time() - start_time)


def measure_stages(index: Index, queries: Queries, rng: np.random.Generator) -> dict[str, float]:
    vectors = rng.standard_normal((len(index), DIMENSIONS), np.float32)
    with patch("lcerank.retrieval.dense.retriever.encode_corpus", return_value=vectors):
        retrievers = {name: index.retriever(name) for name in ("bm25", "ql", "dense", "hybrid")}
        retrievers["dense, faiss"] = index.retriever("dense", dense_search="faiss")
    costs = {}
    for name, retriever in retrievers.items():
        single_query_costs = [
            measure_cpu_milliseconds(retriever.search, {query: queries[query]}) for query in list(queries)[:15]
        ]
        costs[f"{name}, one query"] = float(np.median(single_query_costs))
        costs[f"{name}, each of {QUERY_COUNT}"] = measure_cpu_milliseconds(retriever.search, queries) / QUERY_COUNT
    runs = [retrievers[name].search(queries) for name in ("bm25", "ql")]
    qrels = {query: dict.fromkeys(hits, 1) for query, hits in runs[0].take_top(1).to_dict().items()}
    costs[f"bm25-tuned, tuning on each of {QUERY_COUNT}"] = (
        measure_cpu_milliseconds(tune_bm25, index, queries, qrels) / QUERY_COUNT
    )
    costs[f"fuse, each of {QUERY_COUNT}"] = measure_cpu_milliseconds(fuse, runs) / QUERY_COUNT
    costs[f"fuse, fitting on each of {QUERY_COUNT}"] = (
        measure_cpu_milliseconds(fuse, runs, dev_qrels=qrels) / QUERY_COUNT
    )
    return costs


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.stages", description=__doc__)
    parser.add_argument("--documents", type=int, nargs="+", default=[4_000, 200_000], metavar="N")
    sizes = parser.parse_args().documents
    progress.quiet = True
    rng, (texts, source_queries) = np.random.default_rng(0), load_source_texts()
    columns = []
    with tempfile.TemporaryDirectory() as os.environ["LCERANK_CACHE"]:
        for document_count in sizes:
            corpus = Corpus.from_documents(
                {"_id": str(index), "text": text}
                for index, text in enumerate(generate_documents(texts, document_count, rng))
            )
            queries = {
                str(index): text
                for index, text in enumerate(generate_query_rounds(source_queries, rng)[0][:QUERY_COUNT])
            }
            columns.append(measure_stages(Index.build(corpus), queries, rng))
    rows = [[name, *(f"{column[name]:.2f}" for column in columns)] for name in columns[0]]
    print_table(["CPU milliseconds per query", *(f"{document_count:,} documents" for document_count in sizes)], rows)


if __name__ == "__main__":
    main()
