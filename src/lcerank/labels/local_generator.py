"""Query generation with a small local sequence-to-sequence model."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch

from lcerank.config.runtime import RuntimeConfig
from lcerank.errors import InputError, ModelError
from lcerank.nn.backends.cpu.workers import map_on_workers
from lcerank.nn.backends.selection import count_workers, resolve_device
from lcerank.nn.hub import resolve_model_directory
from lcerank.nn.transformers_logging import silence_transformers
from lcerank.retrieval.arrays import get_or_compute_arrays

DEFAULT_GENERATOR_MODEL = "google/flan-t5-small"

_MAX_NEW_TOKENS = 24
_MAX_SAMPLE_TEXTS = 200
_MAX_UNKNOWN_TOKEN_FRACTION = 0.1


class LocalQueryGenerator:
    prompt = "{}\n\nGenerate a question that this passage answers:"

    def __init__(self, model: str, sample_texts: Sequence[str], runtime: RuntimeConfig) -> None:
        """Load `model`. Raise `InputError` if its tokenizer maps too much of `sample_texts` to the unknown token."""
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        self.model, directory, self._device = model, resolve_model_directory(model), resolve_device(runtime.device)
        self._worker_count = count_workers(self._device, runtime.threads)
        try:
            with silence_transformers():
                self._tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
                self._seq2seq_model = AutoModelForSeq2SeqLM.from_pretrained(directory, trust_remote_code=False)
                self._seq2seq_model.to(self._device)
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{model} cannot generate queries: {str(error).splitlines()[0]} Pass a sequence-to-sequence model "
                f"such as {DEFAULT_GENERATOR_MODEL}, or serve the model and pass its URL as --writer."
            ) from error
        # Another model can be saved at the same path, so the cache key includes each file's size and modification time.
        file_stats = {path.name: path.stat() for path in directory.iterdir() if path.is_file()}
        file_versions = {name: [stat.st_size, stat.st_mtime_ns] for name, stat in file_stats.items()}
        self._cache_key = [str(directory.resolve()), file_versions]
        token_ids = list(itertools.chain(*self._tokenizer(list(sample_texts[:_MAX_SAMPLE_TEXTS]))["input_ids"]))
        if token_ids.count(self._tokenizer.unk_token_id) > _MAX_UNKNOWN_TOKEN_FRACTION * len(token_ids):
            raise InputError(
                f"The vocabulary of {model} does not cover the documents' language, so it cannot generate queries. "
                "Pass --writer with the URL of a model for that language, or pass --queries."
            )

    def generate_queries(self, excerpts: Sequence[str]) -> list[str]:
        """Return a query for each excerpt. Decoding is greedy, so the result is deterministic and is cached."""
        prompts = [self.prompt.format(excerpt) for excerpt in excerpts]
        (queries,) = get_or_compute_arrays(
            "queries", [self._cache_key, prompts], lambda: [self._generate_texts(prompts)]
        )
        return queries.tolist()

    def _generate_texts(self, prompts: list[str]) -> list[str]:
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))  # Minimises padding.
        batches = [
            self._tokenizer([prompts[index] for index in indices], padding=True, return_tensors="pt")
            for indices in itertools.batched(order, math.ceil(len(prompts) / self._worker_count), strict=False)
        ]
        token_ids = list(itertools.chain(*map_on_workers(self._generate_batch, batches, self._worker_count)))
        texts = self._tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        return [text for _, text in sorted(zip(order, texts, strict=True))]

    def _generate_batch(self, batch: Mapping[str, torch.Tensor]) -> list[list[int]]:
        inputs = {name: batch[name].to(self._device) for name in ("input_ids", "attention_mask")}
        return self._seq2seq_model.generate(
            **inputs, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False, num_beams=1
        ).tolist()
