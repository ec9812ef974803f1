"""Sampling of the document excerpts from which queries are generated."""

import re
from typing import NamedTuple

import numpy as np

from lcerank.data import Corpus

_MIN_EXCERPT_LENGTH, _MAX_EXCERPT_LENGTH, _MAX_TITLE_LENGTH = 30, 320, 150  # In characters.
_DOCUMENT_PREFIX_LENGTH = 1_500  # A query about text that the reranker truncates gives no training signal.
_SENTENCE_START_PATTERN = re.compile(r"(?<=[.!?] )|(?<=[。！？])")


class DocumentExcerpt(NamedTuple):
    row: int
    text: str


def sample_excerpts(corpus: Corpus, excerpt_count: int, seed: int) -> list[DocumentExcerpt]:
    """Return up to `excerpt_count` excerpts that start at a sentence, from sampled documents in round-robin order."""
    rng = np.random.default_rng([4, seed])
    rows = rng.choice(len(corpus), min(len(corpus), 2 * excerpt_count), replace=False)
    candidates = []
    for row, title, text in zip(rows, corpus.get_texts(rows, ["title"]), corpus.get_texts(rows, ["text"]), strict=True):
        text = " ".join(text[:_DOCUMENT_PREFIX_LENGTH].split())
        heading = f"{title[:_MAX_TITLE_LENGTH]}: " if title else ""
        starts = [0, *(match.start() for match in _SENTENCE_START_PATTERN.finditer(text))]
        spans = [text[start : start + _MAX_EXCERPT_LENGTH] for start in rng.permutation(starts)]
        spans = [span.rsplit(" ", 1)[0] if len(span) == _MAX_EXCERPT_LENGTH else span for span in spans]
        spans = [span for span in spans if len(span) >= _MIN_EXCERPT_LENGTH]
        candidates += [
            (round_index, DocumentExcerpt(int(row), heading + span)) for round_index, span in enumerate(spans)
        ]
    return [excerpt for _, excerpt in sorted(candidates, key=lambda candidate: candidate[0])[:excerpt_count]]
