"""Time lcerank and sentence-transformers on one CUDA device, in one process, with tokenising included.

The models have random weights and the shapes of MiniLM-L6 and BERT-base. No scored document is scored twice by a
contender, so no cache of whole texts can help. Texts are synthetic and nothing is downloaded, unless --collection and
--tokenizer are given. Set LCERANK_EXPERIMENTAL_CUDA=1 to measure CUDA graphs and the Triton kernels.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import kendalltau
from sentence_transformers import CrossEncoder
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, BertTokenizer

from bench import machine, synthetic, trainers
from bench.tables import print_table
from lcerank import Recipe, Reranker, progress
from lcerank.config.recipe import PLAIN_LCE
from lcerank.data import Corpus, Groups, read_queries

type Call = list[tuple[str, str]]
type ScoreFunction = Callable[[Call], np.ndarray]

MODEL_SIZES = {"minilm": (6, 384), "base": (12, 768)}  # Layer count and hidden size.
# Pairs in a call, warm-up calls, timed calls, and the peer's batch sizes to try.
SCORING_CASES = {
    "long run": (6000, 1, 3, [64, 128, 256, 512, 1024]),
    "call of 100": (100, 10, 50, [16, 32, 64, 128]),
    "call of 10": (10, 30, 100, [16]),
}
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_WARM_UP_GROUP_COUNT = 80


def write_random_model(name: str, tokenizer: Any, directory: Path) -> Path:
    torch.manual_seed(0)
    layer_count, hidden_size = MODEL_SIZES[name]
    config = BertConfig(
        num_hidden_layers=layer_count, hidden_size=hidden_size, intermediate_size=4 * hidden_size, num_labels=1
    )
    BertForSequenceClassification(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def read_texts(directories: Sequence[Path]) -> tuple[list[str], list[str]]:
    """Return the distinct queries and documents of the BEIR collections in `directories`, in a seeded random order."""
    queries, documents = {}, {}
    for directory in directories:
        corpus = Corpus.read(directory)
        documents |= dict.fromkeys(corpus.get_texts(np.arange(len(corpus))))
        queries |= dict.fromkeys(read_queries(directory / "queries.jsonl").values())
    random = np.random.default_rng(0)
    return tuple(random.permutation(np.array(list(texts), dtype=object)).tolist() for texts in (queries, documents))


def create_calls(queries: list[str], documents: list[str]) -> dict[str, list[Call]]:
    """Return each case's warm-up calls and timed calls. Each document is in one call, and a query has at most 100."""
    required_count = sum(size * (warm_up + timed) for size, warm_up, timed, _ in SCORING_CASES.values())
    if len(documents) < required_count:
        raise SystemExit(f"The collections have {len(documents):,} documents, and {required_count:,} are required.")
    numbered, calls = iter(enumerate(documents)), {}
    for case, (size, warm_up_count, timed_count, _) in SCORING_CASES.items():
        chunks = [[next(numbered) for _ in range(size)] for _ in range(warm_up_count + timed_count)]
        calls[case] = [[(queries[i // min(size, 100) % len(queries)], text) for i, text in chunk] for chunk in chunks]
    return calls


def time_calls(score: ScoreFunction, calls: Sequence[Call]) -> list[float]:
    """Return the seconds of each call. Both contenders return host arrays, so each call waits for the device."""
    durations = []
    for call in calls:
        start_time = time.perf_counter()
        score(call)
        durations.append(time.perf_counter() - start_time)
    return durations


def load_peer(model: Path, dtype: torch.dtype) -> Callable[..., np.ndarray]:
    peer = CrossEncoder(str(model), device="cuda", model_kwargs={"dtype": dtype}, activation_fn=torch.nn.Identity())
    return partial(peer.predict, show_progress_bar=False)


def measure_scoring(model: Path, calls: dict[str, list[Call]]) -> dict[str, Any]:
    reranker, results = Reranker.load(model, device="cuda"), {}
    peers = {precision: load_peer(model, dtype) for precision, dtype in _DTYPES.items()}
    reference = load_peer(model, torch.float32)
    for case, (size, warm_up_count, _, batch_sizes) in SCORING_CASES.items():
        warm_up_calls, timed_calls = calls[case][:warm_up_count], calls[case][warm_up_count:]
        candidates = {
            f"{precision}, batch {batch_size}": partial(peer, batch_size=batch_size)
            for precision, peer in peers.items()
            for batch_size in batch_sizes
        }
        trial_calls = [call[:2048] for call in warm_up_calls]
        for peer in peers.values():
            time_calls(peer, trial_calls)
        trials = {setting: statistics.median(time_calls(score, trial_calls)) for setting, score in candidates.items()}
        best_setting = min(trials, key=trials.__getitem__)
        contenders = {"lcerank": reranker.score, "peer": candidates[best_setting]}
        durations: dict[str, list[float]] = {name: [] for name in contenders}
        for score in contenders.values():
            time_calls(score, warm_up_calls)
        for call in timed_calls:
            for name, score in contenders.items():
                durations[name] += time_calls(score, [call])
        sample = timed_calls[0][:100]
        results[case] = {
            "pairs_per_second": {name: size / statistics.median(seconds) for name, seconds in durations.items()},
            "peer_setting": best_setting,
            "tau": {name: float(kendalltau(score(sample), reference(sample))[0]) for name, score in contenders.items()},
            "seconds": durations,
            "peer_trials": trials,
        }
    return results


def measure_training(model: Path, groups: Path, group_count: int) -> dict[str, Any]:
    """Train each contender on the same groups, at the default step size. lcerank's time includes graph capture."""
    recipe = Recipe(**PLAIN_LCE).replace(model=model, learning_rate=2e-5, max_groups=_WARM_UP_GROUP_COUNT, seed=1)

    def measure_rate(trainer: Any, recipe: Recipe) -> float:
        pair_count, seconds = trainers.train_once(trainer, recipe)
        return pair_count / seconds

    candidates = {
        f"{precision}, mini-batch {size}": trainers.SentenceTransformersTrainer(groups, "cuda", precision, size)
        for precision, size in [("bf16", 32), ("bf16", 16), ("fp16", 32)]
    }
    ours = trainers.LcerankTrainer(groups, "cuda")
    for trainer in ours, next(iter(candidates.values())):
        measure_rate(trainer, recipe)
    trials = {setting: measure_rate(trainer, recipe) for setting, trainer in candidates.items()}
    best_setting = max(trials, key=trials.__getitem__)
    recipe = recipe.replace(max_groups=group_count, seed=0)
    rates = {"lcerank": measure_rate(ours, recipe), "peer": measure_rate(candidates[best_setting], recipe)}
    return {"pairs_per_second": rates, "peer_setting": best_setting, "peer_trials": trials, "groups": group_count}


def write_groups(queries: list[str], documents: list[str], directory: Path) -> Path:
    pools = np.random.default_rng(0).integers(len(documents), size=(len(queries), 101), dtype=np.int32)
    corpus = Corpus.from_documents({str(row): text for row, text in enumerate(documents)})
    query_ids = list(map(str, range(len(queries))))
    Groups(corpus, query_ids, queries, list(pools[:, :1]), list(pools[:, 1:])).save(directory)
    return directory


def print_results(name: str, results: dict[str, Any]) -> None:
    rows = []
    for case, result in results.items():
        ours, peer = result["pairs_per_second"].values()
        agreement = " / ".join(f"{tau:.3f}" for tau in result.get("tau", {}).values())
        rows.append([case, f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.2f}", agreement, result["peer_setting"]])
    print_table([name, "lcerank, pairs/s", "Peer, pairs/s", "Ratio", "τ with fp32", "Peer's best setting"], rows)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODEL_SIZES, default=list(MODEL_SIZES))
    parser.add_argument("--collection", nargs="+", type=Path, metavar="DIR", help="BEIR collections of real text")
    parser.add_argument("--tokenizer", metavar="MODEL", help="a BERT tokenizer's name or directory")
    parser.add_argument("--groups", type=int, default=1000, help="groups in the timed training run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to FILE")
    arguments = parser.parse_args()
    if bool(arguments.collection) != bool(arguments.tokenizer):
        parser.error("--collection and --tokenizer must be given together")
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    return arguments


def main() -> None:
    arguments, progress.quiet = parse_arguments(), True
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        if arguments.tokenizer:
            tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer, model_max_length=512)
        else:
            synthetic.write_collection(145, 32_000, root)
            vocabulary = {token: token_id for token_id, token in enumerate(synthetic.build_vocabulary())}
            tokenizer = BertTokenizer(vocab=vocabulary, model_max_length=512)
        queries, documents = read_texts(arguments.collection or [root])
        calls, groups = create_calls(queries, documents), write_groups(queries, documents, root / "groups")
        sample = tokenizer(*map(list, zip(*calls["long run"][1], strict=True)), truncation=True)["input_ids"]
        report = {"machine": machine.describe_machine("cuda"), "mean_pair_length": statistics.fmean(map(len, sample))}
        print(json.dumps(report), end="\n\n", flush=True)
        for name in arguments.models:
            model = write_random_model(name, tokenizer, root / name)
            results = measure_scoring(model, calls) | {"training": measure_training(model, groups, arguments.groups)}
            print_results(name, results)
            report[name] = results
            if arguments.json:
                arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
