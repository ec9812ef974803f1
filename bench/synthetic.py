"""A synthetic vocabulary and synthetic collections, for machines with no network and no data."""

import json
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_SYLLABLES = [consonant + vowel for consonant, vowel in product("bdfghklmnprstvz", "aeiou")]
_VOCABULARY_SIZE = 30522  # As in BERT.


@cache
def build_vocabulary() -> list[str]:
    words = ["".join(syllables) for count in (1, 2, 3) for syllables in product(_SYLLABLES, repeat=count)]
    return [*_SPECIAL_TOKENS, "##s", *words][:_VOCABULARY_SIZE]


def write_collection(mean_word_count: int, document_count: int, directory: Path) -> None:
    """Write a BEIR dataset of Zipfian text with log-normal lengths. A query is ten words of its positive document."""
    rng = np.random.default_rng(0)
    words = np.array(build_vocabulary()[len(_SPECIAL_TOKENS) + 1 :], dtype=object)
    lengths = np.maximum(rng.lognormal(np.log(mean_word_count) - 0.125, 0.5, document_count).astype(int), 10)
    frequency = 1 / np.arange(1, len(words) + 1)
    sampled_words = rng.choice(words, lengths.sum(), p=frequency / frequency.sum())
    sampled_words[rng.random(len(sampled_words)) < 0.25] += "s"  # English has about this many more tokens than words.
    texts = np.split(sampled_words, np.cumsum(lengths)[:-1])
    positives = rng.integers(document_count, size=1500)
    queries = [rng.choice(texts[doc], 10, replace=False) for doc in positives]
    for name, rows in {"corpus": texts, "queries": queries}.items():
        lines = (json.dumps({"_id": str(row), "text": " ".join(text)}) + "\n" for row, text in enumerate(rows))
        (directory / f"{name}.jsonl").write_text("".join(lines))
    (directory / "qrels").mkdir()
    labels = [f"{query}\t{doc}\t1\n" for query, doc in enumerate(positives)]
    for split, split_lines in {"train": labels[:750], "dev": labels[750:]}.items():
        (directory / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(split_lines))
