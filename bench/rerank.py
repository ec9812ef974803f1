"""Reranking benchmark: all contenders score the same calls, interleaved."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bench.cache import get_or_compute_value
from bench.exports import export_model
from bench.machine import measure_matmul_rates
from bench.models import Model, find_model
from bench.processes import Worker, run_in_subprocess
from bench.rerankers import (
    Call,
    Contender,
    LcerankContender,
    OnnxRuntime,
    OpenVino,
    SentenceTransformers,
    get_precision,
    time_call,
    time_calls,
)
from bench.tables import print_table
from bench.tuning import Choices, Settings, get_recommended_settings, search_settings
from bench.workloads import load_collection


@dataclass(frozen=True)
class Case:
    text_kind: str
    call_size: int  # Candidates per call.
    max_cpu_calls: int
    trial_shape: tuple[int, int]  # Call count and call size, for a warm-up or a tuning trial.
    model: str | None = None  # Overrides --model.


CASES = {
    "medium": Case("medium", 100, 8, (1, 100)),
    "short": Case("short", 100, 10, (2, 100)),
    "long": Case("long", 100, 3, (1, 24)),
    "ten": Case("medium", 10, 40, (8, 10)),
    "thousand": Case("short", 1000, 2, (1, 200)),
    "base": Case("short", 100, 3, (1, 40), model="base"),
}
LCERANK_CONTENDERS = ["lcerank-auto", "lcerank-fp32", "lcerank-int8"]
ADAPTIVE_CONTENDERS = ["lcerank-auto-adaptive", "lcerank-int8-adaptive"]
BASELINES = ["st-default", "st-best", "onnx-fp32", "onnx-int8", "openvino-bf16", "openvino-int8"]


def _select_contenders(options: Namespace, model: Model) -> list[str]:
    if options.device == "cuda":
        defaults = ["lcerank-auto", "st-default", "st-best"]
    else:
        defaults = (
            ["lcerank-auto", "lcerank-int8", "onnx-fp32", "openvino-bf16"]
            if options.avx2
            else LCERANK_CONTENDERS + BASELINES
        )
    names = options.contenders or defaults + (
        [] if options.avx2 else ADAPTIVE_CONTENDERS[: 1 if options.device == "cuda" else 2]
    )
    return [
        name for name in names if name not in ADAPTIVE_CONTENDERS or (model.directory / "exits.safetensors").exists()
    ]


def _build_factory(name: str, model: Model, options: Namespace) -> tuple[Callable[..., Contender], Choices]:
    """Return the contender's factory, which takes its settings as keywords, and the search space of those settings."""
    family, precision, *adaptive = name.split("-")
    if family == "lcerank":
        return partial(LcerankContender, model, options.device, precision, bool(adaptive)), {}
    if family == "st":
        if options.device == "cuda":
            choices = {"precision": ["fp16", "bf16"], "batch": [64, 16, 32, 128, 256, 512]}
        else:
            choices = {"precision": ["bf16" if options.machine["bf16"] else "fp32"], "batch": [8, 1, 2, 4, 16, 32]}
        return partial(SentenceTransformers, model, options.device), choices if precision == "best" else {}
    calibration = load_collection("medium", options.synthetic).build_calls(4, 32, split="train")
    model_path = export_model(
        family, precision, model, [(query, text) for query, texts in calibration for text in texts]
    )
    choices = {"streams": [True, False], "batch": [2, 1, 4, 8, 16, 32]}
    if family == "onnx":
        return partial(OnnxRuntime, model, model_path, precision), choices
    float_types = ["f32"] if not options.machine["bf16"] else ["bf16", "f32"] if precision == "int8" else ["bf16"]
    # OpenVINO compiles kernels for each new shape, so padding to a multiple can be faster.
    choices |= {"batch": [4, 1, 2, 8, 16, 32], "pad_to": [32, 16, 1], "float_type": float_types}
    return partial(OpenVino, model, model_path, precision), choices


def _time_settings(
    factory: Callable[..., Contender], warm_up_calls: list[Call], trial_calls: list[Call], settings: Settings
) -> float:
    contender = factory(**settings)
    time_calls(contender, warm_up_calls)
    return time_calls(contender, trial_calls)


def _compute_reference_scores(model: Model, device: str, calls: list[Call]) -> list[list[float]]:
    reference = SentenceTransformers(model, device, batch=64 if device == "cuda" else 2)
    return [reference.score(*call).tolist() for call in calls]


def _measure_contenders(
    factories: dict[str, Callable[[], Contender]], warm_up_calls: list[Call], calls: list[Call], options: Namespace
):
    """Send each call to every contender with time budget remaining, so slow contenders get only the first calls."""
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(factory)) for name, factory in factories.items()}
        rows = {
            name: {"precision": worker.call(get_precision), "seconds": [], "scores": []}
            for name, worker in workers.items()
        }
        for name, worker in workers.items():
            # st-default takes many seconds per call and compiles no kernels in float32, so its warm-up is shortened.
            is_short_warm_up = name == "st-default" and options.device == "cpu"
            worker.call(
                time_calls, [(warm_up_calls[0][0], warm_up_calls[0][1][:8])] if is_short_warm_up else warm_up_calls
            )
        for call_index, call in enumerate(calls):
            for name in list(workers)[:: -1 if call_index % 2 else 1]:
                if sum(rows[name]["seconds"]) < options.seconds:
                    seconds, scores = workers[name].call(time_call, call)
                    rows[name]["seconds"].append(seconds)
                    rows[name]["scores"].append(scores)
        for name, worker in workers.items():
            rows[name]["peak_megabytes"] = worker.get_peak_megabytes(options.device)
    return rows


def _compute_agreement(scores: list[np.ndarray], reference: list[list[float]]) -> dict[str, float]:
    from scipy.stats import kendalltau

    calls = list(zip(scores, reference, strict=False))
    overlaps = [
        np.isin(np.argsort(call_scores)[-10:], np.argsort(reference_scores)[-10:]).mean()
        for call_scores, reference_scores in calls
    ]
    return {
        "tau": float(np.mean([kendalltau(*call).statistic for call in calls])),
        "top_10_overlap": float(np.mean(overlaps)),
    }


def _compute_speedup(lcerank_seconds: list[float], baseline_seconds: list[float]) -> float:
    common_call_count = min(len(lcerank_seconds), len(baseline_seconds))
    return sum(baseline_seconds[:common_call_count]) / sum(lcerank_seconds[:common_call_count])


def _run_case(name: str, options: Namespace) -> dict[str, Any] | None:
    case = CASES[name]
    model = find_model(case.model or options.model, options.synthetic)
    on_gpu = options.device == "cuda"
    trial_call_count, trial_call_size = (10 * case.trial_shape[0], case.call_size) if on_gpu else case.trial_shape
    calls = load_collection(case.text_kind, options.synthetic).build_calls(
        case.call_size, 2 * trial_call_count + case.max_cpu_calls * (10 if on_gpu else 1)
    )
    untimed_calls, calls = (
        [(query, texts[:trial_call_size]) for query, texts in calls[: 2 * trial_call_count]],
        calls[2 * trial_call_count :],
    )
    warm_up_calls, trial_calls = untimed_calls[:trial_call_count], untimed_calls[trial_call_count:]

    factories, settings = {}, {}
    for contender in _select_contenders(options, model):
        factory, choices = _build_factory(contender, model, options)
        settings[contender] = get_recommended_settings(choices)
        if choices and not options.untuned:
            key = (model.shape, case, choices, options.synthetic, options.machine)
            tune = partial(
                run_in_subprocess,
                search_settings,
                choices,
                partial(_time_settings, factory, warm_up_calls, trial_calls),
            )
            settings[contender] = get_or_compute_value(f"settings-{name}-{contender}", key, tune)["best"]
        factories[contender] = partial(factory, **settings[contender])
    compute_reference = partial(run_in_subprocess, _compute_reference_scores, model, options.device, calls)
    reference = get_or_compute_value(f"float32-{name}", (model.key, calls), compute_reference)
    if options.prepare:
        return None

    rows = _measure_contenders(factories, warm_up_calls, calls, options)
    rates = run_in_subprocess(measure_matmul_rates, options.device, model.shape[1], model.shape[3])
    tokenizer = model.load_tokenizer()
    lengths = [[len(pair) for pair in tokenizer.encode_batch([(q, text) for text in texts])] for q, texts in calls]
    for contender, row in rows.items():
        seconds = row["seconds"]
        min_seconds = sum(map(model.count_operations, lengths[: len(seconds)])) / rates[row["precision"]]
        row |= _compute_agreement(row.pop("scores"), reference) | {
            "settings": settings[contender],
            "pairs_per_second": case.call_size * len(seconds) / sum(seconds),
            "median_latency_ms": 1000 * float(np.median(seconds)),
            "fraction_of_peak_rate": None if contender in ADAPTIVE_CONTENDERS else min_seconds / sum(seconds),
        }
        if contender not in BASELINES:
            row["ratios"] = {
                baseline: _compute_speedup(seconds, rows[baseline]["seconds"])
                for baseline in BASELINES
                if baseline in rows
            }
    metadata = {"model": model.name, "call_size": case.call_size, "mean_tokens": float(np.mean(lengths))}
    return metadata | {"tuned": not options.untuned, "matrix_operations_per_second": rates, "contenders": rows}


def _print_case(name: str, result: dict[str, Any]) -> None:
    rates = ", ".join(f"{kind} {rate / 1e9:,.0f}" for kind, rate in result["matrix_operations_per_second"].items())
    print(f"### Reranking, {name}: calls of {result['call_size']:,}, {result['mean_tokens']:.0f} tokens per pair\n")
    print(
        f"{result['model']}. Matrix rates in GFLOP/s: {rates}.{'' if result['tuned'] else ' Baselines are untuned.'}\n"
    )
    rows = result["contenders"]
    print_table(
        ["Contender", "Calls", "Pairs/s", "Latency, ms", "Peak MB", "τ", "Top-10 overlap", "Of peak rate", "Settings"],
        [
            [
                contender,
                str(len(row["seconds"])),
                f"{row['pairs_per_second']:,.1f}",
                f"{row['median_latency_ms']:,.0f}",
                f"{row['peak_megabytes']:,.0f}",
                f"{row['tau']:.3f}",
                f"{row['top_10_overlap']:.0%}",
                "-" if row["fraction_of_peak_rate"] is None else f"{row['fraction_of_peak_rate']:.0%}",
                " ".join([row["precision"], *(f"{k}={v}" for k, v in row["settings"].items() if k != "precision")]),
            ]
            for contender, row in rows.items()
        ],
    )
    if ratios := {contender: row["ratios"] for contender, row in rows.items() if row.get("ratios")}:
        print_table(
            ["Speedup on the same calls", *(baseline for baseline in BASELINES if baseline in rows)],
            [[contender, *(f"{ratio:.2f}" for ratio in row.values())] for contender, row in ratios.items()],
        )


def run_benchmark(options: Namespace) -> dict[str, Any]:
    results = {}
    for name in options.cases or (["medium"] if options.avx2 else CASES):
        if result := _run_case(name, options):
            results[name] = result
            _print_case(name, result)
    return results
