"""Trains a bi-encoder into the cache, and resumes an interrupted run."""

import time
from dataclasses import replace
from pathlib import Path

from lcerank.data import sample_queries
from lcerank.errors import DivergedError, InputError
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import load_checkpoint, translate_read_errors
from lcerank.nn.sentence_modules import SentenceModules
from lcerank.nn.sentence_saving import write_sentence_model
from lcerank.progress import log_message
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.lexical.bm25 import BM25
from lcerank.retrieval.spec import BuildContext, TrainingLabels
from lcerank.retrieval.tuned_dense.config import BiEncoderTrainingConfig, TunedDenseConfig
from lcerank.retrieval.tuned_dense.pairs import PositivesByQuery, TrainingPairs, collect_positives
from lcerank.retrieval.tuned_dense.task import BiEncoderTask, get_max_default_pairs
from lcerank.storage.artifacts import read_manifest, write_artifact
from lcerank.storage.cache import get_or_create_entry
from lcerank.storage.resume import open_cache_resume_directory
from lcerank.training.loop import run_training_loop
from lcerank.training.state import TrainingStateStore

_CACHE_KIND, _FORMAT_VERSION = "bi-encoder", 1
_NEGATIVE_DEPTH = 100


class BiEncoderTrainer:
    """Loads `config.dense_model`. `key` identifies the model that `train_model` writes."""

    def __init__(
        self, index: InvertedIndex, config: TunedDenseConfig, labels: TrainingLabels, context: BuildContext
    ) -> None:
        if context.seed < 0:
            raise InputError(f"`seed` must be at least 0; got {context.seed}.")
        self._index, self._config, self._context = index, config, context
        self._corpus, self._positives = index.corpus.match_qrels_granularity(labels.qrels), collect_positives(labels)
        if not self._positives:
            raise InputError("No query has a relevant document in the qrels. Check --qrels and --train-queries.")
        checkpoint, runtime = load_checkpoint(config.dense_model, per_token_output=True), context.runtime
        precision = "auto" if config.dense_precision == "int8" else config.dense_precision
        self._backend = select_backend(checkpoint.config, runtime.device, precision, runtime.threads, training=True)
        with translate_read_errors(config.dense_model, " for dense retrieval"):
            modules = SentenceModules.read(checkpoint, self._backend.device)
        self._modules = modules = replace(
            modules,
            query_prefix=modules.query_prefix if config.query_prefix is None else config.query_prefix,
            document_prefix=modules.document_prefix if config.document_prefix is None else config.document_prefix,
        )
        self._checkpoint = checkpoint.with_input_format(max_length=modules.max_length, windows="first")
        self.key = [
            [index.fingerprint, self._corpus.fingerprint, list(self._positives.items())],
            [self._checkpoint.fingerprint, modules.fingerprint, modules.query_prefix, modules.document_prefix],
            [getattr(config, name) for name in BiEncoderTrainingConfig.get_setting_names()],
            [context.seed, context.training_seconds, self._backend.precision, self._backend.device.type],
        ]

    def create_task(self) -> BiEncoderTask:
        seed, positives = self._context.seed, self._sample_positives()
        bm25 = BM25(self._index, threads=self._context.runtime.threads)
        run = bm25.search({str(index): query for index, query in enumerate(positives)}, _NEGATIVE_DEPTH)
        pairs = TrainingPairs.create(self._corpus, positives, run)
        return BiEncoderTask(self._checkpoint, self._modules, self._backend, pairs, self._config, seed)

    def train_model(self, output_directory: Path) -> None:
        """Write the artifact `output_directory`, with the trained model in its subdirectory `model`."""
        seconds = self._context.training_seconds
        deadline = None if seconds is None else time.monotonic() + seconds
        with (
            open_cache_resume_directory(_CACHE_KIND, self.key) as resume_directory,
            write_artifact(output_directory, _CACHE_KIND, _FORMAT_VERSION, {}) as staging_directory,
        ):
            task = self.create_task()
            record = run_training_loop(
                task,
                TrainingStateStore(resume_directory / "training"),
                lambda weights: write_sentence_model(
                    replace(self._checkpoint, weights=weights), self._modules, staging_directory / "model"
                ),
                deadline=deadline,
            )
            if record.diverged_at:
                raise DivergedError(
                    f"The retriever diverged by step {record.diverged_at:,}. "
                    f"Pass a --dense-learning-rate below {record.learning_rate:g}."
                )
        log_message(f"Trained a retriever for {record.steps:,} steps, from {len(self._positives):,} training queries.")

    def _sample_positives(self) -> PositivesByQuery:
        """Return the queries that training can reach, so that negatives are not mined for the others."""
        limit = None if self._config.dense_epochs else get_max_default_pairs(self._backend)
        return {query: self._positives[query] for query in sample_queries(self._positives, limit, self._context.seed)}


def get_or_train_model(
    index: InvertedIndex, config: TunedDenseConfig, labels: TrainingLabels, context: BuildContext
) -> Path:
    """Return the cached sentence-transformers directory of `config.dense_model` fine-tuned on `labels`."""

    def verify_entry(directory: Path) -> Path:
        read_manifest(directory, _CACHE_KIND, _FORMAT_VERSION)
        return directory / "model"

    trainer = BiEncoderTrainer(index, config, labels, context)
    return get_or_create_entry(_CACHE_KIND, trainer.key, trainer.train_model, verify_entry, collective=True)
