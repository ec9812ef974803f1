"""The training contenders. Each times the training of a new model on the groups sampled with the recipe's seed."""

import tempfile
import time
from pathlib import Path
from typing import Any

from lcerank.config.recipe import Recipe
from lcerank.data import Groups


class LcerankTrainer:
    def __init__(self, groups: Path, device: str) -> None:
        self.groups, self.device = Groups.read(groups), device

    def train(self, recipe: Recipe, output: Path) -> tuple[int, float]:
        """Return the pair count and seconds, including tokenization and excluding model loading and saving."""
        from lcerank.reranking.finetuning.train import train

        training = train(self.groups, output, recipe, device=self.device)
        return training.pairs, training.seconds


def build_training_arguments(output: Path, device: str, precision: str, **settings: Any) -> Any:
    """Return sentence-transformers' training arguments, with logging and checkpointing disabled for speed."""
    from sentence_transformers import CrossEncoderTrainingArguments

    return CrossEncoderTrainingArguments(
        output_dir=str(output),
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=device == "cpu",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )


class SentenceTransformersTrainer:
    """CrossEncoderTrainer with ListNetLoss, which equals the LCE loss for labels of [100, 0, ...]."""

    def __init__(self, groups: Path, device: str, precision: str, mini_batch: int) -> None:
        self.groups, self.device, self.precision, self.mini_batch = Groups.read(groups), device, precision, mini_batch

    def train(self, recipe: Recipe, output: Path) -> tuple[int, float]:
        from datasets import Dataset
        from sentence_transformers import CrossEncoder, CrossEncoderTrainer
        from sentence_transformers.cross_encoder.losses import ListNetLoss
        from transformers import PrinterCallback

        sampled_groups = self.groups.sample_for_recipe(recipe, 0, recipe.max_groups)
        columns = {
            "query": [query for query, _ in sampled_groups],
            "docs": [self.groups.corpus.get_texts(rows) for _, rows in sampled_groups],
            "labels": [[100.0] + [0.0] * (len(rows) - 1) for _, rows in sampled_groups],
        }
        model = CrossEncoder(recipe.model, device=self.device)
        arguments = build_training_arguments(
            output,
            self.device,
            self.precision,
            num_train_epochs=1,
            per_device_train_batch_size=recipe.groups_per_step,
            learning_rate=recipe.learning_rate,
            warmup_steps=recipe.warmup,
            weight_decay=recipe.weight_decay,
            seed=recipe.seed,
        )
        loss = ListNetLoss(model, mini_batch_size=self.mini_batch)
        trainer = CrossEncoderTrainer(model, arguments, train_dataset=Dataset.from_dict(columns), loss=loss)
        trainer.remove_callback(PrinterCallback)
        start_time = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start_time
        model.save_pretrained(str(output), create_model_card=False)
        return sum(len(rows) for _, rows in sampled_groups), seconds


def train_once(
    trainer: LcerankTrainer | SentenceTransformersTrainer, recipe: Recipe, output_directory: Path | None = None
) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        return trainer.train(recipe, output_directory or Path(temporary_directory))
