"""sentence-transformers' documented way to train a reranker: its hard-negative mining and binary cross-entropy."""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

from bench.cache import get_or_compute_value, get_or_create_directory
from bench.trainers import build_training_arguments
from bench.tuning import Settings, search_settings
from lcerank.data import Dataset

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

_NEGATIVE_COUNT, _LEARNING_RATE, _WARMUP_FRACTION = 5, 2e-5, 0.1
_MAX_STEPS = 10_000_000  # The time budget ends training first.


def _mine_negatives(dataset: Dataset, directory: Path) -> None:
    import datasets
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.util import mine_hard_negatives

    labels = [(query, doc) for query, grades in dataset.train.items() for doc, grade in grades.items() if grade > 0]
    answers = dataset.corpus.get_texts(dataset.corpus.get_rows([doc for _, doc in labels]))
    pairs = datasets.Dataset.from_dict({"query": [dataset.queries[query] for query, _ in labels], "answer": answers})
    embedder = SentenceTransformer(EMBEDDER, device="cpu")
    embedder.max_seq_length = 128  # The length that the model was trained with.
    mined = mine_hard_negatives(
        pairs,
        embedder,
        num_negatives=_NEGATIVE_COUNT,
        absolute_margin=0,
        range_max=100,
        sampling_strategy="top",
        output_format="labeled-pair",
        verbose=False,
    )
    (directory / "pairs.json").write_text(json.dumps(mined.to_dict()))


def _train_for_duration(
    model: str, pairs_directory: Path, seconds: float, seed: int, settings: Settings, output: Path | None = None
) -> float:
    """Train for `seconds` and return the seconds per pair. The linear schedule is a function of elapsed time."""
    import datasets
    import torch
    from sentence_transformers import CrossEncoder, CrossEncoderTrainer
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
    from transformers import PrinterCallback, TrainerCallback

    class TimeBudgetCallback(TrainerCallback):
        def on_train_begin(self, *_, **__) -> None:
            self.start_time, self.elapsed_fraction = time.perf_counter(), 0.0

        def on_pre_optimizer_step(self, *_, optimizer, **__) -> None:
            self.elapsed_fraction = (time.perf_counter() - self.start_time) / seconds
            for group in optimizer.param_groups:
                group["lr"] = _LEARNING_RATE * max(
                    min(self.elapsed_fraction / _WARMUP_FRACTION, (1 - self.elapsed_fraction) / (1 - _WARMUP_FRACTION)),
                    0,
                )

        def on_step_end(self, arguments, state, control, **_) -> None:
            control.should_training_stop = self.elapsed_fraction >= 1

    cross_encoder, time_budget = CrossEncoder(model, device="cpu"), TimeBudgetCallback()
    examples = datasets.Dataset.from_dict(json.loads((pairs_directory / "pairs.json").read_text()))
    loss = BinaryCrossEntropyLoss(cross_encoder, pos_weight=torch.tensor(_NEGATIVE_COUNT))
    with tempfile.TemporaryDirectory() as temporary_directory:
        overrides = {"max_steps": _MAX_STEPS, "per_device_train_batch_size": settings["batch"], "seed": seed}
        arguments = build_training_arguments(Path(temporary_directory), "cpu", settings["precision"], **overrides)
        trainer = CrossEncoderTrainer(
            cross_encoder, arguments, train_dataset=examples, loss=loss, callbacks=[time_budget]
        )
        trainer.remove_callback(PrinterCallback)
        step_count = trainer.train().global_step
    elapsed_seconds = time.perf_counter() - time_budget.start_time
    if output:
        cross_encoder.save_pretrained(str(output), create_model_card=False)
    return elapsed_seconds / (step_count * settings["batch"])


def train_baseline(
    dataset: Dataset, model: str, output: Path, seconds: float, seed: int, machine: dict
) -> tuple[int, float]:
    """Train with the fastest settings and return the pair count and seconds, excluding mining and tuning."""
    key = dataset.corpus.fingerprint, sorted(dataset.train)
    pairs_directory = get_or_create_directory("baseline-negatives", key, partial(_mine_negatives, dataset))
    choices = {"precision": ["bf16" if machine["bf16"] else "fp32"], "batch": [16, 4, 8, 32, 64]}
    tune = partial(
        search_settings, choices, partial(_train_for_duration, model, pairs_directory, max(seconds / 30, 8), 100)
    )
    best_settings = get_or_compute_value("settings-baseline-recipe", (key, model, choices, machine), tune)["best"]
    return round(seconds / _train_for_duration(model, pairs_directory, seconds, seed, best_settings, output)), seconds
