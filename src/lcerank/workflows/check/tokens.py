"""Checks for truncation and unknown tokens, on a sample of the documents and of the training queries."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from lcerank.config.recipe import Recipe
from lcerank.data import Dataset
from lcerank.nn.checkpoint import ModelMetadata, read_model_metadata
from lcerank.nn.tokenization import MAX_WINDOWED_TOKENS
from lcerank.workflows.check.diagnostic import DataDiagnostic, format_example

_SAMPLE_SIZE = 500
_MAX_TEXT_CHARACTERS = 8000  # The length of a longer text is extrapolated from a prefix of this size.
_UNKNOWN_FRACTION_THRESHOLD = 1 / 3  # A text with at least this fraction of unknown tokens is reported.
_UNKNOWN_TOKENS = "[UNK]", "<unk>"
_LETTER_PATTERN = re.compile(r"[^\W\d_]")


class _TokenizedSample(NamedTuple):
    """Texts with their token counts and their fractions of unknown tokens."""

    ids: list[str]
    texts: list[str]
    lengths: np.ndarray
    unknown_fractions: np.ndarray

    def format_example(self, index: np.integer) -> str:
        return format_example(self.ids[index], self.texts[index])


def check_tokenization(dataset: Dataset, recipe: Recipe, model: ModelMetadata | None) -> Iterator[DataDiagnostic]:
    model = (model or read_model_metadata(recipe.model)).with_input_format(
        max_length=recipe.max_length, fields=recipe.fields, windows=recipe.windows
    )
    tokenizer, input_format, corpus = model.tokenizer, model.input_format, dataset.corpus
    rng = np.random.default_rng(recipe.seed)
    rows = np.sort(rng.choice(len(corpus), min(len(corpus), _SAMPLE_SIZE), replace=False))
    train_ids = list(dataset.train)
    sampled_ids = [train_ids[i] for i in rng.choice(len(train_ids), min(len(train_ids), _SAMPLE_SIZE), replace=False)]
    documents = tokenize_sample(
        tokenizer, corpus.ids.take(rows).to_pylist(), corpus.get_texts(rows, input_format.fields)
    )
    queries = tokenize_sample(tokenizer, sampled_ids, [dataset.queries[query] for query in sampled_ids])

    yield from _check_unknown_tokens("documents", documents, model.name)
    yield from _check_unknown_tokens("queries", queries, model.name)
    max_tokens = input_format.max_length - tokenizer.num_special_tokens_to_add(True)
    length_remedy = (
        "Raise --max-length"
        if input_format.max_length < model.config.max_sequence_length
        else "Use a --model with a longer context"
    )
    yield from _check_truncation("queries", queries, max_tokens // 2, f"{length_remedy}, or shorten the queries.")
    if input_format.windows == "max":
        yield from _check_truncation("documents", documents, MAX_WINDOWED_TOKENS, "Split the documents into chunks.")
    else:
        max_tokens -= min(int(np.median(queries.lengths)), max_tokens // 2)
        remedy = f"{length_remedy}, use --windows max, or split them into chunks."
        yield from _check_truncation("documents", documents, max_tokens, remedy)


def tokenize_sample(tokenizer: Tokenizer, ids: list[str], texts: list[str]) -> _TokenizedSample:
    encodings = tokenizer.encode_batch([text[:_MAX_TEXT_CHARACTERS] for text in texts], add_special_tokens=False)
    lengths, letter_tokens = [], []
    for encoding, text in zip(encodings, texts, strict=True):
        lengths.append(round(len(encoding) * max(len(text) / _MAX_TEXT_CHARACTERS, 1)))
        # Count only tokens of letters: a byte-level tokenizer also splits a curly quote into partial characters.
        token_spans = zip(encoding.ids, encoding.offsets, strict=True)
        letter_tokens.append([token for token, span in token_spans if _LETTER_PATTERN.search(text, *span)])
    distinct_ids = set().union(*letter_tokens)
    unknown_ids = {token for token in distinct_ids if _is_unknown_token(tokenizer.decode([token], False))}
    unknown_fractions = [sum(token in unknown_ids for token in row) / max(len(row), 1) for row in letter_tokens]
    return _TokenizedSample(ids, texts, np.array(lengths), np.array(unknown_fractions))


def _is_unknown_token(piece: str) -> bool:
    """Return whether `piece` indicates an unsupported script: an unknown token, a partial character or one letter."""
    piece = piece.strip().removeprefix("##")
    if piece in _UNKNOWN_TOKENS or "\N{REPLACEMENT CHARACTER}" in piece:
        return True
    # One wide character, as in Chinese, is a word or a syllable.
    return len(piece) == 1 and piece.isalpha() and not piece.isascii() and unicodedata.east_asian_width(piece) != "W"


def _check_unknown_tokens(text_type: str, sample: _TokenizedSample, model_name: str) -> Iterator[DataDiagnostic]:
    count, total = int((sample.unknown_fractions >= _UNKNOWN_FRACTION_THRESHOLD).sum()), len(sample.ids)
    if count:
        worst_index = sample.unknown_fractions.argmax()
        overall_fraction = np.average(sample.unknown_fractions, weights=sample.lengths)
        yield DataDiagnostic(
            f"unreadable_{text_type}",
            count,
            total,
            f"The vocabulary of {model_name} does not cover {count:,} of {total:,} sampled {text_type}: a third or "
            f"more of their tokens are unknown tokens or single letters ({overall_fraction:.0%} in the whole sample).",
            f"{sample.unknown_fractions[worst_index]:.0%} of {sample.format_example(worst_index)}",
            "Use a --model that supports the language, such as the multilingual BAAI/bge-reranker-v2-m3.",
            warning=count > 0.05 * total,
        )


def _check_truncation(
    text_type: str, sample: _TokenizedSample, max_tokens: int, remedy: str
) -> Iterator[DataDiagnostic]:
    truncated_counts = np.maximum(sample.lengths - max_tokens, 0)
    count, total = int((truncated_counts > 0).sum()), len(truncated_counts)
    if count:
        # Average the per-text fractions, so that one very long document does not trigger the warning.
        mean_fraction = float(np.mean(truncated_counts / np.maximum(sample.lengths, 1)))
        longest_index = truncated_counts.argmax()
        yield DataDiagnostic(
            f"truncated_{text_type}",
            count,
            total,
            f"{count:,} of {total:,} sampled {text_type} are truncated to {max_tokens:,} tokens. "
            f"On average, {mean_fraction:.1%} of a text's tokens are dropped.",
            f"{sample.format_example(longest_index)} has about {sample.lengths[longest_index]:,} tokens",
            remedy,
            warning=mean_fraction > 0.15,
        )
