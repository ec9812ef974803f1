"""Startup benchmark: the help text, time to first score, and the command line against the library."""

import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from statistics import median
from typing import Any

from bench.models import Model, find_model
from bench.processes import Worker
from bench.rerankers import LcerankContender
from bench.tables import print_table
from bench.workloads import load_collection
from lcerank.data import Corpus, Run, read_queries

_LCERANK = Path(sys.executable).with_name("lcerank")
_FIRST_SCORE_SCRIPTS = {
    "lcerank": "from lcerank import Reranker; Reranker.load({!r}, device={!r}).score({!r})",
    "st": "from sentence_transformers import CrossEncoder; CrossEncoder({!r}, device={!r}).predict({!r})",
}


def _time_command(command: list) -> float:
    start_time = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stderr}")
    return time.perf_counter() - start_time


def _measure_median_seconds(commands: dict[str, list], round_count: int) -> dict[str, float]:
    """Return each command's median seconds. An untimed first round warms the disk cache and the JIT cache."""
    times = [{name: _time_command(command) for name, command in commands.items()} for _ in range(round_count + 1)]
    return {name: median(row[name] for row in times[1:]) for name in commands}


def _time_library_rerank(contender: LcerankContender, run_path: Path, data_directory: Path) -> float:
    arguments = Run.read(run_path), Corpus.read(data_directory), read_queries(data_directory / "queries.jsonl")
    contender.clear_cache()
    start_time = time.perf_counter()
    contender.reranker.rerank(*arguments)
    return time.perf_counter() - start_time


def _measure_full_run(model: Model, options: Namespace) -> dict[str, float]:
    collection_data = load_collection("medium", options.synthetic)
    query_count = round(options.seconds * (100 if options.device == "cuda" else 3)) or 1
    run = collection_data.search(collection_data.sample_queries("dev", query_count), 100)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        Worker(LcerankContender, model, options.device, "auto") as library,
    ):
        full_run_path, single_pair_path, warm_up_path = (
            Path(temporary_directory, name) for name in ("full.trec", "one.trec", "warm-up.trec")
        )
        run.write(full_run_path)
        collection_data.search(collection_data.sample_queries("train", 1), 1).write(single_pair_path)
        collection_data.search(collection_data.sample_queries("train", 2), 100).write(warm_up_path)
        command = [_LCERANK, "rerank", model.directory, "--device", options.device, "--overwrite"]
        command += [
            "--corpus",
            collection_data.directory,
            "--queries",
            collection_data.directory / "queries.jsonl",
            "-o",
            Path(temporary_directory, "out"),
        ]
        library.call(_time_library_rerank, warm_up_path, collection_data.directory)
        seconds = {"library": 0.0, "command": 0.0}
        for name in ("library", "command", "command", "library"):
            if name == "library":
                seconds[name] += library.call(_time_library_rerank, full_run_path, collection_data.directory) / 2
            else:
                seconds[name] += _time_command([*command, "--run", full_run_path]) / 2
        return seconds | {
            "command_on_one_pair": _time_command([*command, "--run", single_pair_path]),
            "pairs": len(run.docs),
        }


def run_benchmark(options: Namespace) -> dict[str, Any]:
    model = find_model(options.model, options.synthetic)
    if options.prepare:
        return {}
    help_seconds = _measure_median_seconds({"help": [_LCERANK, "--help"]}, 5)["help"]
    arguments = str(model.directory), options.device, [("what is a reranker", "A reranker orders candidates.")]
    first_score_seconds = _measure_median_seconds(
        {name: [sys.executable, "-c", code.format(*arguments)] for name, code in _FIRST_SCORE_SCRIPTS.items()}, 3
    )
    full_run = _measure_full_run(model, options)
    net_seconds = full_run["command"] - full_run["command_on_one_pair"]

    print(f"### Startup\n\n{model.name}.\n")
    rows = [
        ("`lcerank --help`", help_seconds, ""),
        ("New process to first score, sentence-transformers", first_score_seconds["st"], ""),
        (
            "New process to first score, lcerank",
            first_score_seconds["lcerank"],
            f"{first_score_seconds['lcerank'] / first_score_seconds['st']:.0%} of the time",
        ),
        (f"`Reranker.rerank` on {full_run['pairs']:,} pairs, warm", full_run["library"], ""),
        (
            "`lcerank rerank` on the same run",
            full_run["command"],
            f"{full_run['library'] / full_run['command']:.0%} of the rate",
        ),
        ("The same, minus its time on one pair", net_seconds, f"{full_run['library'] / net_seconds:.0%} of the rate"),
    ]
    print_table(
        ["Operation", "Seconds", "Ratio"], [[operation, f"{seconds:.2f}", ratio] for operation, seconds, ratio in rows]
    )
    return {
        "model": model.name,
        "help_seconds": help_seconds,
        "first_score_seconds": first_score_seconds,
        "full_run": full_run,
    }
