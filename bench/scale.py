"""Index, search, mine and start training on a generated collection of MS MARCO's size, and on a tenth of it.

Documents come from bench.bm25, with 60 words on average. A query is five consecutive words of its only positive. Each
stage runs as an lcerank command in a separate process. Memory is read from /proc, so this requires Linux.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.bm25 import generate_documents, load_source_texts
from bench.tables import print_table
from lcerank.parallel import resolve_thread_count

DOCUMENT_COUNT, QUERY_COUNT = 3_200_000, 367_000
MEDIAN_WORD_COUNT, QUERY_WORD_COUNT, WARM_UP_DOCUMENT_COUNT = 50, 5, 1000
STAGES = {
    "index": "index corpus.jsonl -o index",
    "search": "search index queries.tsv -o run.trec",
    "mine": "mine --run run.trec --qrels qrels.txt --corpus index/corpus --queries queries.tsv -o groups",
    "train": "train groups -o model --model google/bert_uncased_L-2_H-128_A-2 --max-groups 40",
}


class ResourceUsage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_anonymous_bytes: int  # Excludes memory-mapped files.
    peak_resident_bytes: int


def write_collection(texts: list[str], document_count: int, directory: Path) -> int:
    """Write a corpus, queries and qrels to `directory`, and return the corpus's word count."""
    rng, word_count = np.random.default_rng(0), 0
    positives = set(rng.choice(document_count, document_count * QUERY_COUNT // DOCUMENT_COUNT, replace=False).tolist())
    with (
        (directory / "corpus.jsonl").open("w", encoding="utf-8") as corpus,
        (directory / "queries.tsv").open("w", encoding="utf-8") as queries,
        (directory / "qrels.txt").open("w", encoding="utf-8") as qrels,
    ):
        for row, text in enumerate(generate_documents(texts, document_count, rng, MEDIAN_WORD_COUNT)):
            corpus.write(f'{{"_id": "D{row}", "text": {json.dumps(text)}}}\n')
            word_count += text.count(" ") + 1
            if row in positives:
                document_words = text.replace('"', "").split()
                start = rng.integers(max(len(document_words) - QUERY_WORD_COUNT, 0) + 1)
                queries.write(f"{row}\t{' '.join(document_words[start : start + QUERY_WORD_COUNT])}\n")
                qrels.write(f"{row} 0 D{row} 1\n")
    return word_count


def run_command(command: str, directory: Path) -> ResourceUsage:
    start_time, peaks = time.perf_counter(), {"RssAnon": 0, "VmHWM": 0}
    process = subprocess.Popen([sys.executable, "-m", "lcerank", *command.split()], cwd=directory)
    while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
        for name, size in re.findall(r"(RssAnon|VmHWM):\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peaks[name] = max(peaks[name], 1024 * int(size))
        time.sleep(0.02)
    _, status, usage = wait_result
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"lcerank {command} failed with exit status {process.returncode}.")
    return ResourceUsage(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, *peaks.values())


def measure_stages(texts: list[str], document_count: int, stages: list[str]) -> dict[str, ResourceUsage]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        word_count = write_collection(texts, document_count, Path(temporary_directory))
        costs = {stage: run_command(STAGES[stage], Path(temporary_directory)) for stage in stages}
        megabytes = Path(temporary_directory, "corpus.jsonl").stat().st_size / 1e6
    print(f"{document_count:,} documents of {word_count / document_count:.1f} words, {megabytes:,.0f} MB.\n")
    rows = [
        [stage, f"{cost.seconds:,.1f}", f"{cost.cpu_seconds:,.1f}", *(f"{size / 1e9:.2f}" for size in cost[2:])]
        for stage, cost in costs.items()
    ]
    print_table(["Stage", "Seconds", "CPU seconds", "Peak anonymous GB", "Peak resident GB"], rows)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.scale", description=__doc__)
    parser.add_argument("--documents", type=int, default=DOCUMENT_COUNT, metavar="N")
    document_count = parser.parse_args().documents
    if document_count < 100 * WARM_UP_DOCUMENT_COUNT:
        parser.error(f"--documents must be at least {100 * WARM_UP_DOCUMENT_COUNT}, got {document_count}")
    print(f"Cores: {resolve_thread_count()}. The first two runs compile the kernels and measure startup time.\n")
    texts, _ = load_source_texts()
    measure_stages(texts, WARM_UP_DOCUMENT_COUNT, list(STAGES))
    startup_seconds = measure_stages(texts, WARM_UP_DOCUMENT_COUNT, ["index"])["index"].cpu_seconds
    small_cost, full_cost = (
        (measure_stages(texts, size, list(STAGES))["index"].cpu_seconds - startup_seconds) / size
        for size in (document_count // 10, document_count)
    )
    print(
        f"Indexing per document, excluding startup: {small_cost * 1e6:.1f} µs of CPU time in a tenth of the collection "
        f"and {full_cost * 1e6:.1f} µs in all of it, {full_cost / small_cost - 1:+.0%}."
    )


if __name__ == "__main__":
    main()
