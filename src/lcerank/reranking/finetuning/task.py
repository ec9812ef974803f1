"""The cross-encoder's training task: a recipe applied to mined groups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from lcerank.config.recipe import Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Groups
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.backends.transfer import copy_to_device
from lcerank.nn.batch import PackedBatch, Pair
from lcerank.nn.checkpoint import Checkpoint, load_checkpoint
from lcerank.nn.encoder import Encoder
from lcerank.nn.model_config import Weights
from lcerank.nn.tokenization import DocumentText, PairTokenizer
from lcerank.reranking.finetuning.dev import DEV_MEASURE, Dev
from lcerank.reranking.finetuning.distillation import Scores, Teacher, compute_teacher_scores
from lcerank.reranking.finetuning.schedule import DEV_DEPTH, create_schedule
from lcerank.reranking.reranker import Reranker
from lcerank.reranking.scorer import Scorer
from lcerank.storage.hashing import compute_content_hash
from lcerank.training import losses
from lcerank.training.replicas import ModelReplicas
from lcerank.training.task import Batch, TrainingExample, TrainingTask

_LOSS_FUNCTIONS = {
    "lce": (losses.compute_lce_loss, losses.compute_lce_distillation_loss),
    "pointwise": (losses.compute_pointwise_loss, losses.compute_pointwise_distillation_loss),
}
_PROBE_PAIRS_PER_GROUP = 8


@dataclass(frozen=True)
class DocumentExample(TrainingExample):
    windows: Sequence[Pair] = ()  # The document's windows, from which `select_inputs` selects `pair`.
    teacher_score: float | None = None


class CrossEncoderTask(TrainingTask[DocumentExample]):
    """A group is one query's positive document followed by its negatives, and an example's output is its logit."""

    metric_name = DEV_MEASURE

    def __init__(
        self,
        groups: Groups,
        recipe: Recipe,
        runtime: RuntimeConfig,
        dev: Dev | None = None,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """`checkpoint` is `recipe.model`, if the caller has loaded it. It is not modified."""
        self._groups, self._recipe = groups, recipe
        checkpoint = (checkpoint or load_checkpoint(recipe.model)).with_input_format(
            max_length=recipe.max_length, fields=recipe.fields, separator=recipe.separator, windows=recipe.windows
        )
        self.backend = select_backend(
            checkpoint.config, runtime.device, recipe.precision, runtime.threads, training=True
        )
        self.schedule = create_schedule(recipe, len(groups), self.backend)
        self.tokenizer = PairTokenizer(checkpoint)
        self.teachers = [Teacher(model, runtime) for model in recipe.teacher or ()]
        for teacher in self.teachers:
            teacher.check_vocabulary(groups, self.tokenizer)
        self._teacher_scores: Scores | None = None
        # A softmax is shift-invariant, so the bias's gradient is only rounding error, which Adam would amplify.
        is_shift_invariant = recipe.loss == "lce" and not recipe.pointwise_weight
        self.model = ModelReplicas(
            checkpoint.with_head(recipe.seed).weights,
            self.backend,
            examples_per_step=recipe.group_size * recipe.groups_per_step,
            weight_decay=recipe.weight_decay,
            word_rate=recipe.word_rate,
            frozen_names=["classifier.bias"] if is_shift_invariant else [],
        )
        self.starts_as_reranker = checkpoint.has_head
        self._initial_weights = self.model.copy_weights() if recipe.start_weight and checkpoint.has_head else {}
        # The manifest is dropped because the initial model's exit heads do not apply to the trained weights.
        self.checkpoint = replace(checkpoint, weights={}, manifest={})
        self.dev = dev and dev.sample(self.schedule.max_dev_queries, recipe.seed)
        self.evaluates_initial_model = bool(dev) and checkpoint.has_head
        self.job_key = self._compute_job_key(checkpoint)

    def _compute_job_key(self, initial_checkpoint: Checkpoint) -> str:
        """Hash the inputs that determine the weights. Changing the hash would make saved states unresumable."""
        inputs = self._recipe.to_job_key() | {
            "groups": self._groups.fingerprint,
            "model": initial_checkpoint.fingerprint,
            "teacher": [teacher.fingerprint for teacher in self.teachers],
            "precision": [self.backend.precision, self.backend.device.type],
        }
        if not (dev := self.dev):
            return compute_content_hash([inputs, []])
        query_texts = [dev.queries[query_id] for query_id in dev.qrels]
        return compute_content_hash([inputs, [dev.run.fingerprint, dev.corpus.fingerprint, query_texts, dev.qrels]])

    def precompute_targets(self) -> None:
        if self.teachers:
            group_count = self.schedule.group_count
            self._teacher_scores = compute_teacher_scores(self.teachers, self._groups, self._recipe, group_count)
            self.teachers = []  # Frees their memory.

    def sample_texts(self, start: int, count: int) -> list[list[tuple[str, DocumentText]]]:
        """Return the query-document pairs of `count` groups, in training order from group index `start`."""
        corpus, samples = self._groups.corpus, self._groups.sample_for_recipe(self._recipe, start, count)
        return [[(query, text) for text in self.tokenizer.read_documents(corpus, rows)] for query, rows in samples]

    def sample_batch(self, step: int) -> Batch[DocumentExample]:
        recipe = self._recipe
        start = (step - 1) * recipe.groups_per_step
        texts = self.sample_texts(start, min(recipe.groups_per_step, self.schedule.group_count - start))
        documents = iter(
            self.tokenizer.encode_windows([pair for group in texts for pair in group], self.backend.threads)
        )
        rng = np.random.default_rng([2, step, recipe.seed])

        def create_example(group_index: int, index: int, seed: int) -> DocumentExample:
            windows = next(documents)
            teacher_score = None if self._teacher_scores is None else self._teacher_scores[group_index, index]
            return DocumentExample(windows[0], seed if recipe.dropout == "on" else None, 1, windows, teacher_score)

        return [
            [
                create_example(group_index, index, seed)
                for index, seed in enumerate(rng.integers(2**32, size=len(group)))
            ]
            for group_index, group in enumerate(texts, start)
        ]

    def select_inputs(self, batch: Batch[DocumentExample]) -> Batch[DocumentExample]:
        """Select each document's best window: it determines the document's score, so only it has a gradient."""
        windows = [pair for group in batch for example in group if len(example.windows) > 1 for pair in example.windows]
        if not windows:
            return batch
        scores = iter(self.model.score_pairs(windows).tolist())

        def select_window(example: DocumentExample) -> DocumentExample:
            if len(example.windows) == 1:
                return example
            return replace(example, pair=max(example.windows, key=lambda _: next(scores)))

        return [[select_window(example) for example in group] for group in batch]

    def compute_outputs(self, encoder: Encoder, inputs: PackedBatch, examples: Sequence[DocumentExample]) -> Tensor:
        return encoder.score_batch(inputs)

    def compute_loss(
        self, outputs: Tensor, micro_batch: Batch[DocumentExample], batch: Batch[DocumentExample]
    ) -> Tensor:
        recipe, group_sizes = self._recipe, [len(group) for group in micro_batch]
        compute_label_loss, compute_distillation_loss = _LOSS_FUNCTIONS[recipe.loss]
        loss = compute_label_loss(outputs, group_sizes)
        if recipe.loss == "lce" and recipe.pointwise_weight:
            loss = loss + recipe.pointwise_weight * losses.compute_pointwise_loss(outputs, group_sizes)
        if micro_batch[0][0].teacher_score is not None:
            teacher_scores = np.array([example.teacher_score for group in micro_batch for example in group], np.float32)
            distillation_loss = compute_distillation_loss(
                outputs, copy_to_device(teacher_scores, outputs.device), group_sizes
            )
            loss = recipe.label_weight * loss + (1 - recipe.label_weight) * distillation_loss
        # The divisor counts the whole batch, so the gradient is independent of micro-batching.
        return loss / (len(batch) if recipe.loss == "lce" else sum(map(len, batch)))

    def has_collapsed(self) -> bool:
        """Return whether the pairs of the first two groups all have the same score, or a score is NaN."""
        texts = [pair for group in self.sample_texts(0, 2) for pair in group[:_PROBE_PAIRS_PER_GROUP]]
        # Long documents may share a prefix, so their last windows are scored too.
        documents = self.tokenizer.encode_windows(texts, self.backend.threads)
        pairs = [pair for windows in documents for pair in (windows[0], windows[-1])]
        scores = self.backend.score_pairs(self.model.inference_encoder, pairs)
        return not scores.max() - scores.min() >= 1e-5 * scores.abs().max().clamp_min(1)

    def create_checkpoint(self) -> Weights:
        """Return the current weights, interpolated with the initial ones by `recipe.start_weight`."""
        weights = self.model.copy_weights()
        for name, initial_weight in self._initial_weights.items():
            weights[name].lerp_(initial_weight, self._recipe.start_weight or 0)
        return weights

    def evaluate_model(self, weights: Weights) -> float | None:
        if not (dev := self.dev):
            return None
        reranker, depth = Reranker(self.create_scorer(weights)), min(DEV_DEPTH, self._recipe.depth)
        return dev.compute_metric(reranker.rerank(dev.run, dev.corpus, dev.queries, depth=depth), self._recipe)

    def create_scorer(self, weights: Weights) -> Scorer:
        return Scorer(replace(self.checkpoint, weights=weights), self.backend, self.tokenizer)
