"""Benchmark BM25 indexing and search against bm25s, on generated collections of any size.

A document is a span of real text from the collections in LCERANK_DATA, which preserves word frequencies and
co-occurrence. Some of its words are resampled from the full text, so documents are distinct, and a few are synthetic
names from an unbounded Zipfian tail, so the vocabulary grows with the collection. Queries come from the collections,
some with a synthetic name appended. Without LCERANK_DATA, text and queries come from Python's reference manual.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bench.processes import Worker
from bench.tables import print_table
from lcerank.parallel import resolve_thread_count

K, K1, B = 100, 0.9, 0.4
SOURCES = ("fairytaleqa", "medquad", "scifact", "trec-dl19")
MEDIAN_WORD_COUNT, RESAMPLED_WORD_FRACTION, NAME_WORD_FRACTION, NAME_QUERY_FRACTION = 85, 0.3, 0.03, 0.25
SEARCH_ROUNDS, QUERIES_PER_ROUND = 5, 2000
SYLLABLES = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in "aiou"]


def load_source_texts() -> tuple[list[str], list[str]]:
    """Return real document texts and query texts."""
    if directory := os.environ.get("LCERANK_DATA"):
        from lcerank.data import Corpus, read_queries

        corpora = [Corpus.read(Path(directory, name)) for name in SOURCES]
        texts = [text for corpus in corpora for text in corpus.table["text"].to_pylist()]
        return texts, [
            text for name in SOURCES for text in read_queries(Path(directory, name, "queries.jsonl")).values()
        ]
    from pydoc_data.topics import topics

    lines = [line for text in topics.values() for line in text.splitlines()]
    return list(topics.values()), [line for line in lines if len(line.split()) > 5]


def generate_names(count: int, rng: np.random.Generator) -> list[str]:
    ranks = (100 / (1 - rng.random(count)) ** 3).clip(max=2**40).astype(np.int64).tolist()
    return ["".join(SYLLABLES[rank >> shift & 63] for shift in range(0, rank.bit_length(), 6)) for rank in ranks]


def generate_documents(
    texts: list[str], count: int, rng: np.random.Generator, median_word_count: int = MEDIAN_WORD_COUNT
) -> Iterator[str]:
    words = pa.array(" ".join(texts).split()).dictionary_encode()
    word_ids = words.indices.to_numpy()
    for start in range(0, count, 20_000):
        lengths = 1 + rng.lognormal(np.log(median_word_count), 0.6, min(20_000, count - start)).astype(np.int64)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        positions = np.repeat(rng.integers(len(word_ids), size=len(lengths)), lengths) + np.arange(offsets[-1])
        uniform_samples = rng.random(len(positions))
        is_resampled, is_name = uniform_samples < RESAMPLED_WORD_FRACTION, uniform_samples > 1 - NAME_WORD_FRACTION
        positions[is_resampled] = rng.integers(len(word_ids), size=is_resampled.sum())
        sampled_ids = word_ids[positions % len(word_ids)]
        sampled_ids[is_name] = len(words.dictionary) + np.arange(is_name.sum())
        vocabulary = pa.concat_arrays([words.dictionary, pa.array(generate_names(is_name.sum(), rng), pa.string())])
        yield from pc.binary_join(pa.LargeListArray.from_arrays(offsets, vocabulary.take(sampled_ids)), " ").to_pylist()


def generate_query_rounds(source_queries: list[str], rng: np.random.Generator) -> list[list[str]]:
    count = (SEARCH_ROUNDS + 1) * QUERIES_PER_ROUND
    sampled_ids = np.resize(rng.permutation(len(source_queries)), count)
    queries = [
        f"{source_queries[index]} {name}" if rng.random() < NAME_QUERY_FRACTION else source_queries[index]
        for index, name in zip(sampled_ids, generate_names(count, rng), strict=True)
    ]
    return [queries[start : start + QUERIES_PER_ROUND] for start in range(0, count, QUERIES_PER_ROUND)]


class LcerankBm25:
    def __init__(self, corpus_path: Path) -> None:
        from lcerank.data import Corpus
        from lcerank.retrieval import Index

        Index.build(Corpus.from_documents({"0": "compile the kernels"}))
        self.corpus = Corpus.read(corpus_path)

    def build_index(self) -> None:
        from lcerank.retrieval import BM25, Index

        self.retriever = None
        self.retriever = BM25(Index.build(self.corpus), K1, B)

    def search(self, queries: list[str]) -> None:
        self.run = self.retriever.search({str(index): query for index, query in enumerate(queries)}, K)

    def get_hits(self) -> list[np.ndarray]:
        return np.split(self.run.docs, self.run.offsets[1:-1])


class Bm25s:
    def __init__(self, corpus_path: Path) -> None:
        import bm25s
        import Stemmer

        self.retriever = bm25s.BM25(K1, B, method="lucene", backend="numba")
        self.retriever.compile(activate_numba=True, warmup=True)
        self.tokenizer_options = {"stopwords": "en", "stemmer": Stemmer.Stemmer("porter", 0), "show_progress": False}
        self.texts = ["compile the kernels"]
        self.build_index()
        with corpus_path.open(encoding="utf-8") as lines:
            self.texts = [json.loads(line)["text"] for line in lines]

    def build_index(self) -> None:
        import bm25s

        self.retriever.scores = None
        self.retriever.index(bm25s.tokenize(self.texts, **self.tokenizer_options), show_progress=False)

    def search(self, queries: list[str]) -> None:
        import bm25s

        tokens = bm25s.tokenize(queries, return_ids=False, **self.tokenizer_options)
        self.results = self.retriever.retrieve(tokens, k=K, n_threads=resolve_thread_count(), show_progress=False)

    def get_hits(self) -> list[np.ndarray]:
        return [docs[scores > 0] for docs, scores in zip(*self.results, strict=True)]


CONTENDERS = {"lcerank": LcerankBm25, "bm25s": Bm25s}


def measure_seconds(contender: Any, method: str, *arguments: Any) -> float:
    start_time = time.perf_counter()
    getattr(contender, method)(*arguments)
    return time.perf_counter() - start_time


def compare_contenders(corpus_path: Path, document_count: int, rounds: list[list[str]]) -> dict[str, Any]:
    """Return median rates over interleaved rounds. Reading `corpus_path` and JIT compilation are not timed."""
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(factory, corpus_path)) for name, factory in CONTENDERS.items()}
        for worker in workers.values():  # Nothing is timed until both have loaded.
            worker.call(bool)

        def time_each_contender(*call: Any) -> list[float]:
            return [worker.call(measure_seconds, *call) for worker in workers.values()]

        indexing_seconds = [time_each_contender("build_index") for _ in range(3 if document_count <= 200_000 else 1)]
        _warm_up, *search_seconds = [time_each_contender("search", queries) for queries in rounds]
        lcerank_hits, bm25s_hits = (worker.call(CONTENDERS[name].get_hits) for name, worker in workers.items())
        result: dict[str, Any] = {"documents": document_count, "megabytes": corpus_path.stat().st_size / 1e6}
        result["overlap"] = sum(map(len, map(np.intersect1d, lcerank_hits, bm25s_hits))) / sum(map(len, bm25s_hits))
        for index, (name, worker) in enumerate(workers.items()):
            result[name] = {
                "documents_per_second": document_count / statistics.median(row[index] for row in indexing_seconds),
                "queries_per_second": QUERIES_PER_ROUND / statistics.median(row[index] for row in search_seconds),
                "peak_megabytes": worker.get_peak_megabytes("cpu"),
            }
    return result


def print_result(result: dict[str, Any]) -> None:
    print("{documents:,} documents, {megabytes:,.0f} MB. The top {K} overlap by {overlap:.1%}.\n".format(K=K, **result))
    metrics = [list(result[name].values()) for name in CONTENDERS]
    rows = [[name, *(f"{value:,.0f}" for value in values)] for name, values in zip(CONTENDERS, metrics, strict=True)]
    rows.append(["lcerank / bm25s", *(f"{value / baseline:.2f}" for value, baseline in zip(*metrics, strict=True))])
    print_table(["BM25", "Indexing, documents/s", "Search, queries/s", "Peak MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.bm25", description=__doc__)
    parser.add_argument("--documents", type=int, nargs="+", default=[100_000, 1_000_000], metavar="N")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write all results to this file")
    options = parser.parse_args()
    if min(options.documents) < K:
        parser.error(f"--documents must be at least {K}, got {min(options.documents)}")
    print(f"Cores: {resolve_thread_count()}. Tokenization is timed. Tokenizer differences lower the overlap.\n")
    texts, source_queries = load_source_texts()
    results = []
    for document_count in options.documents:
        rng = np.random.default_rng(0)
        rounds = generate_query_rounds(source_queries, rng)
        with tempfile.TemporaryDirectory() as directory:
            corpus_path = Path(directory, "corpus.jsonl")
            with corpus_path.open("w", encoding="utf-8") as file:
                for row, text in enumerate(generate_documents(texts, document_count, rng)):
                    file.write(json.dumps({"_id": str(row), "text": text}) + "\n")
            results.append(compare_contenders(corpus_path, document_count, rounds))
        print_result(results[-1])
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(
                json.dumps({"cores": resolve_thread_count(), "k": K, "sizes": results}, indent=2) + "\n"
            )


if __name__ == "__main__":
    main()
