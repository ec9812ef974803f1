"""Text normalization and keys for detecting duplicate queries and documents."""

import unicodedata

import numpy as np

from lcerank.data.corpus import Corpus

_ROW_BATCH_SIZE = 2048


def normalize_text(text: str) -> str:
    """Return `text` in NFKC form, case-folded, with whitespace collapsed and trailing punctuation removed."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(" ?.!。")


def compute_text_hashes(corpus: Corpus, rows: np.ndarray) -> np.ndarray:
    """Return a hash of the normalized text of each of the distinct `rows`, in an array indexed by corpus row.

    Duplicates have equal keys. The title is hashed only if the text is empty.
    """
    keys = np.zeros(len(corpus), np.int64)
    for start in range(0, len(rows), _ROW_BATCH_SIZE):
        batch_rows = rows[start : start + _ROW_BATCH_SIZE]
        texts = corpus.get_texts(batch_rows, ["text"])
        if not all(texts):
            texts = [text or title for text, title in zip(texts, corpus.get_texts(batch_rows, ["title"]), strict=True)]
        keys[batch_rows] = [hash(normalize_text(text)) for text in texts]
    return keys
