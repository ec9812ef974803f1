"""Training benchmark against sentence-transformers on the same groups: speed and memory, or dev quality."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from bench.cache import get_or_compute_value, get_or_create_directory
from bench.models import Model, find_model
from bench.processes import Worker, run_in_subprocess
from bench.tables import print_table
from bench.trainers import LcerankTrainer, SentenceTransformersTrainer, train_once
from bench.tuning import Settings, get_recommended_settings, search_settings
from bench.workloads import Collection, load_collection
from lcerank.config.recipe import PLAIN_LCE, Recipe
from lcerank.data import Corpus, Queries, Run, read_qrels
from lcerank.evaluation import compare
from lcerank.reranking.finetuning.mining import mine

_PLAIN_RECIPE = Recipe(**PLAIN_LCE)  # The same computation as the baseline's.
_ROUND_COUNT = 2
_GROUP_COUNTS = {"cpu": (8, 24), "cuda": (80, 400)}  # For the warm-up, and per round.
_QUALITY_GROUPS, _QUALITY_LEARNING_RATE, _QUALITY_QUERIES = 1000, 1e-4, 300


def _mine_groups(data: Collection, directory: Path) -> None:
    queries = data.sample_queries("train", 2000)
    qrels = read_qrels(data.directory / "qrels/train.tsv")
    mine(data.search(queries, 100), {query: qrels[query] for query in queries}, data.corpus, queries).save(directory)


def _time_settings(factory: Callable[..., Any], recipe: Recipe, settings: Settings) -> float:
    with Worker(partial(factory, **settings)) as worker:
        worker.call(train_once, recipe.replace(max_groups=recipe.max_groups // 2, seed=recipe.seed + 1))
        return worker.call(train_once, recipe)[1]


def _build_factories(model: Model, options: Namespace) -> dict[str, partial]:
    data = load_collection("medium", options.synthetic)
    groups = get_or_create_directory("groups", data.directory, partial(_mine_groups, data))
    if options.device == "cuda":
        choices = {"precision": ["bf16", "fp16"], "mini_batch": [32, 8, 16]}
    else:
        choices = {"precision": ["bf16" if options.machine["bf16"] else "fp32"], "mini_batch": [4, 1, 2, 8, 16]}
    baseline_factory, settings = (
        partial(SentenceTransformersTrainer, groups, options.device),
        get_recommended_settings(choices),
    )
    if not (options.untuned or options.quality):
        recipe = _PLAIN_RECIPE.replace(
            model=model.directory, learning_rate=2e-5, max_groups=_GROUP_COUNTS[options.device][0], seed=100
        )
        tune = partial(search_settings, choices, partial(_time_settings, baseline_factory, recipe))
        key = (model.shape, choices, options.synthetic, options.machine)
        settings = get_or_compute_value("settings-train-st-best", key, tune)["best"]
    return {
        "lcerank-auto": partial(LcerankTrainer, groups, options.device),
        "st-best": partial(baseline_factory, **settings),
    }


def _measure_speed(model: Model, factories: dict[str, partial], options: Namespace) -> dict[str, Any]:
    warm_up_group_count, group_count = _GROUP_COUNTS[options.device]
    recipe = _PLAIN_RECIPE.replace(model=model.directory, learning_rate=2e-5, max_groups=options.groups or group_count)
    rows = {name: {"settings": factory.keywords, "pairs": 0, "seconds": 0.0} for name, factory in factories.items()}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(factory)) for name, factory in factories.items()}
        for worker in workers.values():
            worker.call(
                train_once, recipe.replace(max_groups=min(warm_up_group_count, recipe.max_groups), seed=_ROUND_COUNT)
            )
        for seed in range(_ROUND_COUNT):
            for name in list(workers)[:: -1 if seed % 2 else 1]:
                pair_count, seconds = workers[name].call(train_once, recipe.replace(seed=seed))
                rows[name]["pairs"] += pair_count
                rows[name]["seconds"] += seconds
        for name, row in rows.items():
            row["pairs_per_second"] = row["pairs"] / row["seconds"]
            row["peak_megabytes"] = workers[name].get_peak_megabytes(options.device)

    print(f"### Training: {recipe.groups_per_step} groups of {recipe.group_size} per step\n")
    print(f"{model.name}.{' The baseline is untuned.' if options.untuned else ''}\n")
    table = []
    for name, row in rows.items():
        speed, memory = (row[metric] / rows["st-best"][metric] for metric in ("pairs_per_second", "peak_megabytes"))
        row |= {"speed_ratio": speed, "memory_ratio": memory}
        rate, peak = f"{row['pairs_per_second']:,.1f}", f"{row['peak_megabytes']:,.0f}"
        settings = " ".join(f"{setting}={value}" for setting, value in row["settings"].items())
        table.append([name, f"{row['pairs']:,}", rate, f"{speed:.2f}", peak, f"{memory:.2f}", settings])
    print_table(["Contender", "Pairs", "Pairs/s", "Ratio", "Peak MB", "Ratio", "Settings"], table)
    return {"model": model.name, "tuned": not options.untuned, "contenders": rows}


def _rerank_run(directory: Path, device: str, data_directory: Path, run: dict, queries: Queries) -> dict:
    from lcerank import Reranker

    reranker = Reranker.load(directory, precision="fp32", device=device)
    return reranker.rerank(Run.from_dict(run), Corpus.read(data_directory), queries).to_dict()


def _measure_quality(model: Model, factories: dict[str, partial], options: Namespace) -> dict[str, Any]:
    """Compare the final checkpoints of the contenders, scored by the same code."""
    recipe = _PLAIN_RECIPE.replace(
        model=model.directory, learning_rate=_QUALITY_LEARNING_RATE, max_groups=options.groups or _QUALITY_GROUPS
    )
    data = load_collection("medium", options.synthetic)
    queries = data.sample_queries("dev", _QUALITY_QUERIES)
    candidates = data.search(queries, 100).to_dict()
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directories = {"start": model.directory} | {
            name: Path(temporary_directory, name) for name in reversed(factories)
        }
        for name, factory in factories.items():
            with Worker(factory) as worker:
                worker.call(train_once, recipe, model_directories[name])
        runs = {
            name: Run.from_dict(
                run_in_subprocess(_rerank_run, directory, options.device, data.directory, candidates, queries)
            )
            for name, directory in model_directories.items()
        }
    qrels = read_qrels(data.directory / "qrels/dev.tsv")
    comparison = compare({query: qrels[query] for query in queries}, runs, "nDCG@10")
    print(
        f"### Dev quality after {recipe.max_groups:,} groups at learning rate {recipe.learning_rate}\n\n{model.name}.\n"
    )
    print(f"```\n{comparison.table()}\n```\n")
    return {"model": model.name, "groups": recipe.max_groups} | comparison.to_json()


def run_benchmark(options: Namespace) -> dict[str, Any]:
    names = ["tiny"] if options.quality else [options.model, "base"] if options.device == "cuda" else [options.model]
    results = {}
    for name in dict.fromkeys(names):
        model = find_model(name, options.synthetic)
        factories = _build_factories(model, options)
        if not options.prepare:
            results[name] = (_measure_quality if options.quality else _measure_speed)(model, factories, options)
    return results
