"""Measure whether `fit`'s recommendation is ever worse than the baselines, and how well it is calibrated.

Each case is a complete `fit` per seed. The recommended system is then evaluated on the full test split, against the
better of the first stage and the starting model. LCERANK_DATA is a directory that contains the collection in BEIR
format.
"""

import argparse
import os
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import lcerank
from bench.tables import print_table
from lcerank import progress
from lcerank.data import Dataset, Qrels, Run, sample_queries
from lcerank.reranking.calibration import Reliability
from lcerank.reranking.finetuning.dev import Dev
from lcerank.reranking.policy import Policy
from lcerank.workflows.fit.model_selection import label_results

CASES = {
    "ordinary": "Unmodified data",
    "few": "50 labeled queries",
    "wrong": "A third of training labels wrong",
    "rate": "Learning rate 0.05",
    "perfect": "First stage near perfect",
    "blind": "First stage misses 70%",
}


class SafetyBenchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.dataset = dataset = Dataset.read(Path(os.environ["LCERANK_DATA"], options.collection))
        self.recipe = lcerank.Recipe(
            model=options.model,
            depth=options.depth,
            max_length=options.max_length,
            windows="first",
            max_groups=options.groups,
            max_eval_queries=options.dev_queries,
        )
        self.labels = dataset.train | dataset.dev | dataset.test
        queries = {query: dataset.queries[query] for query in self.labels}
        self.bm25_results = lcerank.Index.build(dataset.corpus).search(queries, options.depth + 10).to_dict()
        self.starting_model = lcerank.Reranker.load(
            options.model, max_length=options.max_length, threads=options.threads
        )
        self._logit_cache: dict[tuple[str, int], float] = {}

    def build_first_stage_run(self, case: str) -> Run:
        """Return the BM25 run. Case `perfect` moves 95% of the positives to the top; `blind` removes 70% of them."""
        rng, results = np.random.default_rng(0), {query: dict(hits) for query, hits in self.bm25_results.items()}
        for query, hits in results.items():
            for document in self.labels[query]:
                if case == "perfect" and rng.random() < 0.95:
                    hits[document] = max(hits.values(), default=0) + 0.5
                elif case == "blind" and rng.random() < 0.7:
                    hits.pop(document, None)
        return Run.from_dict(results).take_top(self.options.depth).bind(self.dataset.corpus)

    def build_fit_arguments(self, case: str, seed: int) -> dict[str, Any]:
        train, dev = self.dataset.train, self.dataset.dev
        if case == "few":
            return {"qrels": {query: train[query] for query in sample_queries(train, 50, seed)}}
        overrides = {"learning_rate": 0.05} if case == "rate" else {}
        return {"qrels": self._corrupt_labels(train, seed) if case == "wrong" else train, "dev_qrels": dev, **overrides}

    def _corrupt_labels(self, qrels: Qrels, seed: int) -> Qrels:
        """Replace a third of the labels in `qrels` with another BM25 candidate, which mining cannot detect."""
        rng, corrupted_qrels = np.random.default_rng(seed), dict(qrels)
        for query in sample_queries(qrels, len(qrels) // 3, seed + 1000):
            if negatives := [
                doc for doc in list(self.bm25_results[query])[: self.options.depth] if doc not in qrels[query]
            ]:
                corrupted_qrels[query] = {str(rng.choice(negatives)): 1}
        return corrupted_qrels

    def compute_start_logits(self, run: Run) -> np.ndarray:
        """Return the starting model's logits for `run`, cached across cases and seeds."""
        keys = list(zip(np.repeat(run.query_ids, np.diff(run.offsets)).tolist(), run.docs.tolist(), strict=True))
        missing_keys = [key for key in keys if key not in self._logit_cache]
        texts = self.dataset.corpus.get_texts([row for _, row in missing_keys])
        scores = self.starting_model.score(
            (self.dataset.queries[query], text) for (query, _), text in zip(missing_keys, texts, strict=True)
        )
        self._logit_cache.update(zip(missing_keys, scores.tolist(), strict=True))
        return np.array([self._logit_cache[key] for key in keys])

    def run_trial(self, case: str, seed: int) -> dict[str, Any]:
        dataset, run, unblended_policy = self.dataset, self.build_first_stage_run(case), Policy(self.options.depth)
        test_set = Dev(run.select(dataset.test), dataset.corpus, dataset.queries, dataset.test)
        with tempfile.TemporaryDirectory() as temporary_directory:
            report = lcerank.fit(
                output=Path(temporary_directory, "out"),
                corpus=dataset.corpus,
                queries=dataset.queries,
                test_qrels=dict(list(dataset.test.items())[:5]),  # Unused in selection; evaluated below.
                run=run,
                recipe=self.recipe.replace(seed=seed),
                shortcuts=False,
                threads=self.options.threads,
                **self.build_fit_arguments(case, seed),
            )
            reranker = lcerank.Reranker.load(report.model, threads=self.options.threads)
        policy, system = reranker.policy, report.to_json()["choice"]["system"]
        start_logits = self.compute_start_logits(test_set.run)
        logits = reranker.logits(test_set.run, dataset.corpus, dataset.queries) if system == "tuned" else start_logits
        ranks = np.arange(len(logits)) - test_set.run.offsets[:-1].repeat(np.diff(test_set.run.offsets))
        advised = policy.reorder_run(test_set.run, logits[ranks < policy.depth]) if policy.advised else test_set.run
        runs = {
            "first": test_set.run,
            "start": unblended_policy.reorder_run(test_set.run, start_logits),
            "advised": advised,
        }
        result = {name: test_set.compute_metric(run, self.recipe) for name, run in runs.items()} | {"system": system}
        if case == "ordinary" and policy.advised:
            scores, relevant, ranks = label_results(
                unblended_policy.reorder_run(test_set.run, logits), test_set, self.recipe
            )
            for name, mask in {"all": ranks > 0, "top 10": ranks <= 10}.items():
                result[name] = Reliability.from_probabilities(reranker.probabilities(scores[mask]), relevant[mask])
        print(f"{case}, seed {seed}: depth {policy.depth}, blend {policy.blend:g}, {result}", flush=True)
        return result


def _format_case_row(case: str, trials: list[dict[str, Any]]) -> list[str]:
    first, start, advised = (np.array([trial[name] for trial in trials]) for name in ("first", "start", "advised"))
    margins = advised - np.maximum(first, start)
    selection_counts = ", ".join(
        f"{name} ×{count}" for name, count in Counter(trial["system"] for trial in trials).items()
    )
    means = (f"{values.mean():.3f}" for values in (first, start, advised))
    return [CASES[case], *means, f"{margins.mean():+.3f}", f"{margins.min():+.3f}", selection_counts]


def _format_calibration_row(name: str, trials: list[dict[str, Any]]) -> list[str]:
    ece, skill = np.mean([(trial[name].ece, trial[name].skill) for trial in trials], axis=0)
    return [name, f"{ece:.3f}", f"{skill:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.safety", description=__doc__)
    add_argument = parser.add_argument
    add_argument("collection", help="such as fairytaleqa or medquad")
    add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    add_argument("--seeds", type=int, default=3)
    add_argument("--model", default="cross-encoder/ms-marco-TinyBERT-L2-v2")
    add_argument("--groups", type=int, default=200)
    add_argument("--max-length", type=int, default=192)
    add_argument("--depth", type=int, default=20)
    add_argument("--dev-queries", type=int, default=100)
    add_argument("--threads", type=int)
    options = parser.parse_args()
    progress.quiet = True
    warnings.filterwarnings("ignore", ".* is not advised")
    benchmark = SafetyBenchmark(options)
    results_by_case = {
        case: [benchmark.run_trial(case, seed) for seed in range(options.seeds)] for case in options.cases
    }
    print(
        f"\n{options.collection}: nDCG@10 on {len(benchmark.dataset.test):,} test queries, over {options.seeds} seeds\n"
    )
    header = ["Case", "First stage", "Starting model", "Recommended", "Margin", "Worst seed", "Selected"]
    print_table(header, [_format_case_row(case, case_results) for case, case_results in results_by_case.items()])
    if calibrated := [result for result in results_by_case.get("ordinary", []) if "all" in result]:
        rows = [_format_calibration_row(name, calibrated) for name in ("all", "top 10")]
        print_table(["Candidates", "Calibration error", "Brier skill score"], rows)


if __name__ == "__main__":
    main()
