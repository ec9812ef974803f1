"""Benchmark lcerank against baseline libraries, in one run on one machine.

LCERANK_DATA is a directory that contains fairytaleqa, fairytaleqa-stories and trec-dl19 in BEIR format. Without it,
texts and weights are synthetic and nothing is downloaded. The first run exports the models, tunes the baselines, and
caches the results in out/bench.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import machine, rerank, startup, train
from bench.processes import run_in_subprocess


def _run_bm25_benchmark(options: argparse.Namespace) -> dict:
    if options.prepare:
        return {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        results_path = Path(temporary_directory, "bm25.json")
        subprocess.run([sys.executable, "-m", "bench.bm25", "--json", results_path], check=True)
        return json.loads(results_path.read_text())


PARTS = {
    "rerank": rerank.run_benchmark,
    "train": train.run_benchmark,
    "startup": startup.run_benchmark,
    "bm25": _run_bm25_benchmark,
}


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add_argument = parser.add_argument
    contenders = rerank.LCERANK_CONTENDERS + rerank.ADAPTIVE_CONTENDERS + rerank.BASELINES
    add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all that apply)")
    add_argument("--json", type=Path, metavar="FILE", help="also write all results to this file")
    add_argument(
        "--model",
        default="minilm",
        help="tiny, minilm, base, a Hub name or a directory; a model from fit adds the adaptive contenders",
    )
    add_argument("--cases", nargs="+", choices=rerank.CASES, metavar="CASE", help=f"rerank: {', '.join(rerank.CASES)}")
    add_argument("--contenders", nargs="+", choices=contenders, metavar="NAME", help=f"rerank: {', '.join(contenders)}")
    add_argument(
        "--seconds", type=float, default=5, help="time budget per contender and case; also scales startup's run"
    )
    add_argument("--groups", type=int, help="train: groups per round")
    add_argument("--quality", action="store_true", help="train: compare the dev quality reached by the two-layer model")
    add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda implies --synthetic")
    add_argument("--synthetic", action="store_true", help="random weights and texts, with no download")
    add_argument("--avx2", action="store_true", help="restrict torch, oneDNN, MKL and Numba to AVX2")
    add_argument("--untuned", action="store_true", help="skip tuning the baselines' settings")
    add_argument("--prepare", action="store_true", help="populate the caches without measuring")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{unknown.pop()!r} is not a part: choose from {', '.join(PARTS)}")
    if options.seconds <= 0:
        parser.error(f"--seconds must be positive, got {options.seconds:g}")
    on_gpu = options.device == "cuda"
    options.parts = options.parts or (["rerank"] if options.avx2 else ["rerank", "train"] if on_gpu else list(PARTS))
    options.synthetic |= on_gpu or not os.environ.get("LCERANK_DATA")
    return options


def main() -> None:
    options = _parse_options()
    if options.avx2:
        os.environ.update(machine.AVX2)  # before the fork server starts, which every contender inherits from
    options.machine = run_in_subprocess(machine.describe_machine, options.device)
    versions = ", ".join(f"{name} {version}" for name, version in options.machine["versions"].items())
    print("{processor}, {instructions}, cores: {cores}.".format(**options.machine), f"{versions}.")
    if options.avx2:
        print(machine.AVX2_NOTE)
    if options.synthetic:
        print("Texts are synthetic. Random weights give valid speeds, but their τ does not predict a trained model's.")
    print(flush=True)
    results = {"command": sys.argv[1:], "machine": options.machine, "synthetic": options.synthetic}
    for part in options.parts:
        results[part] = PARTS[part](options)
        if options.json:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
