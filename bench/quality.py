"""Measure the gain in test nDCG@10 from the same starting model, data and training time.

`default` and `paper` are lcerank's presets, `documented` is sentence-transformers' recipe, and `no-labels` is the
default on generated queries. Each trains on the CPU and saves its final weights. All are scored by the same code, with
no blend, on a GPU if one is available. LCERANK_DATA is the directory of collections. Results are cached in out/bench.
"""

import argparse
import json
import os
from functools import partial
from pathlib import Path

import numpy as np

from bench import documented_recipe, machine
from bench.cache import get_or_compute_value, get_or_create_directory
from bench.tables import print_table
from lcerank import BM25, Index, Recipe, Reranker, evaluate, mine, train
from lcerank.config.labels import QueryGeneratorConfig
from lcerank.data import Dataset, sample_queries
from lcerank.evaluation.statistics import estimate_mean
from lcerank.labels.generation import generate_labels
from lcerank.workflows.code_search import write_code_search
from lcerank.workflows.fit.label_defaults import apply_label_defaults

_COLLECTIONS = "fairytaleqa", "medquad", "scifact", "demo"
_CONTENDERS = "default", "paper", "documented", "no-labels"
_MAX_GROUPS = 10_000_000  # The time budget ends training first.
_COST_FILE = "cost.json"


class QualityExperiment:
    def __init__(self, collection_name: str, options: argparse.Namespace) -> None:
        self.options = options
        is_demo = collection_name == "demo"
        directory = (
            get_or_create_directory("demo", (), write_code_search)
            if is_demo
            else Path(os.environ["LCERANK_DATA"], collection_name)
        )
        self.dataset = dataset = Dataset.read(directory)
        self.retriever = BM25(Index.get_or_build_cached(dataset.corpus))
        labels = getattr(dataset, options.split)
        self.qrels = {query: labels[query] for query in sample_queries(labels, options.queries, 0)}
        self.run = self.retriever.search({query: dataset.queries[query] for query in self.qrels})

    def get_or_train_model(self, contender: str, seed: int) -> Path:
        """Return a cached directory with `model/` and the training cost (pair count and seconds)."""
        options = self.options
        recipe = Recipe.preset("paper" if contender == "paper" else "default").replace(model=options.model, seed=seed)
        settings = (options.model, seed) if contender == "documented" else (recipe, options.fill)

        def populate(directory: Path) -> None:
            (directory / _COST_FILE).write_text(
                json.dumps(self._train_contender(contender, recipe, directory / "model"))
            )

        key = settings, options.seconds, options.machine, self.dataset.corpus.fingerprint
        return get_or_create_directory(f"model-{contender}", key, populate)

    def get_query_ndcg(self, model: str | Path) -> list[float]:
        """Return the nDCG@10 of each query."""
        options = self.options
        key = (
            str(model),
            self.dataset.corpus.fingerprint,
            options.split,
            options.queries,
            options.depth,
            options.precision,
        )
        return get_or_compute_value("quality", key, partial(self._compute_query_ndcg, model))

    def _compute_query_ndcg(self, model: str | Path) -> list[float]:
        reranker = Reranker.load(model, precision=self.options.precision)
        run = reranker.rerank(self.run, self.dataset.corpus, self.dataset.queries, depth=self.options.depth)
        return evaluate(self.qrels, run, "nDCG@10").per_query["nDCG@10"].tolist()

    def _train_contender(self, contender: str, recipe: Recipe, output: Path) -> tuple[int, float]:
        dataset, options = self.dataset, self.options
        if contender == "documented":
            return documented_recipe.train_baseline(
                dataset, options.model, output, options.seconds, recipe.seed, options.machine
            )
        queries, qrels = dataset.queries, dataset.train
        if contender == "no-labels":
            queries, qrels, provenance, _ = generate_labels(dataset.corpus, {}, recipe, QueryGeneratorConfig())
            recipe = apply_label_defaults(recipe, provenance)
        run = self.retriever.search({query: queries[query] for query in qrels})
        groups = mine(run, qrels, dataset.corpus, queries, positives=recipe.positives)
        recipe = recipe.replace(max_groups=_MAX_GROUPS) if options.fill else recipe
        training = train(groups, output, recipe, device="cpu", seconds=options.seconds)
        return training.pairs, training.seconds


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.quality", description=__doc__)
    add_argument = parser.add_argument
    add_argument("--model", default="cross-encoder/ms-marco-TinyBERT-L2-v2")
    add_argument("--seconds", type=float, default=120, help="maximum training time")
    add_argument(
        "--fill", action="store_true", help="train for all of --seconds, even if the recipe would stop earlier"
    )
    add_argument("--seeds", type=int, default=3)
    add_argument("--collections", nargs="+", choices=_COLLECTIONS, default=_COLLECTIONS)
    add_argument("--contenders", nargs="+", choices=_CONTENDERS, default=_CONTENDERS[:3])
    add_argument("--split", choices=["dev", "test"], default="test")
    add_argument("--queries", type=int, help="a sample of the split (default: all)")
    add_argument("--depth", type=int, default=100)
    add_argument("--precision", default="auto", help="scoring precision")
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    options.machine = machine.describe_machine("cpu")
    rows, gains = [], {contender: [] for contender in options.contenders}
    for collection_name in options.collections:
        experiment = QualityExperiment(collection_name, options)
        start_ndcg, first_contender_ndcg = np.array(experiment.get_query_ndcg(options.model)), None
        for contender in options.contenders:
            directories = [experiment.get_or_train_model(contender, seed) for seed in range(options.seeds)]
            ndcg = np.mean([experiment.get_query_ndcg(directory / "model") for directory in directories], axis=0)
            first_contender_ndcg = ndcg if first_contender_ndcg is None else first_contender_ndcg
            gains[contender].append((ndcg - start_ndcg).mean())
            cost = np.mean([json.loads((directory / _COST_FILE).read_text()) for directory in directories], axis=0)
            cells = (
                f"{start_ndcg.mean():.3f}",
                _format_interval(ndcg - start_ndcg),
                _format_interval(ndcg - first_contender_ndcg),
            )
            rows.append([f"{collection_name}, {contender}", *(f"{amount:,.0f}" for amount in cost), *cells])
    print_table(["", "Pairs", "Seconds", "Start", "Gain, 95% interval", f"Against {options.contenders[0]}"], rows)
    print_table(
        ["", "Mean gain"],
        [[contender, f"{np.mean(collection_gains):+.4f}"] for contender, collection_gains in gains.items()],
    )


def _format_interval(differences: np.ndarray) -> str:
    estimate = estimate_mean(differences, -1, 1)
    return f"{estimate.mean:+.3f} [{estimate.low:+.3f}, {estimate.high:+.3f}]" if differences.any() else ""


if __name__ == "__main__":
    main()
