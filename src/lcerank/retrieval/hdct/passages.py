"""Splits documents into passages of whole sentences, recording each word's term and first token."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lcerank.data.ragged import compute_offsets, compute_segment_ids, concatenate_ranges
from lcerank.nn.batch import Pair
from lcerank.nn.checkpoint import Checkpoint
from lcerank.nn.prompts import SpecialTokens
from lcerank.retrieval.inverted_index import InvertedIndex
from lcerank.retrieval.lexical.words import split_words

MAX_PASSAGE_WORDS = 300
NO_TERM = -1

_SENTENCE_END_PATTERN = r"[.!?]+[\"'”’)]*\s|[。！？]|\n\s*\n"
_MAX_TOKENS = 512
_MAX_TOKENS_PER_WORD = 6  # Only a word's first token is scored. The limit stops a URL from filling a passage.


@dataclass(frozen=True)
class Passage:
    row: int
    number: int  # From 1 within its document.
    pair: Pair
    token_indices: np.ndarray  # The index of each word's first token.
    terms: np.ndarray  # Each word's term in the index; `NO_TERM` for a stop word.


class PassageReader:
    """Tokenizes the index's own words, so that every indexed word has at least one token."""

    def __init__(self, index: InvertedIndex, checkpoint: Checkpoint, include_titles: bool) -> None:
        """With `include_titles`, a document's title is the first segment of its first passage."""
        self._index, self._tokenizer = index, checkpoint.tokenizer
        self._include_titles = include_titles and "title" in index.corpus.fields
        self._prefix_ids, _, self._suffix_ids = SpecialTokens.from_tokenizer(self._tokenizer, pair=False)
        self._token_budget = (
            min(checkpoint.config.max_sequence_length, _MAX_TOKENS) - len(self._prefix_ids) - 2 * len(self._suffix_ids)
        )

    def read_passages(self, rows: np.ndarray) -> list[Passage]:
        corpus = self._index.corpus
        titles = corpus.get_texts(rows, ["title"]) if self._include_titles else [""] * len(rows)
        bodies = pc.split_pattern_regex(pa.array(corpus.get_texts(rows, ["text"])), _SENTENCE_END_PATTERN).to_pylist()
        sentences = [text for title, body in zip(titles, bodies, strict=True) for text in (title, *body)]
        words, word_counts = split_words(pa.array(sentences, pa.large_string()))
        terms, tokens, token_offsets = self._tokenize_words(words)
        sentence_ends = compute_offsets(word_counts)
        passages = []
        row_offsets = compute_offsets([1 + len(body) for body in bodies])
        for row, (first_index, end_index) in zip(rows, pairwise(row_offsets), strict=True):
            row_ends = sentence_ends[first_index : end_index + 1]
            for number, (start, stop) in enumerate(pairwise(self._find_boundaries(row_ends, token_offsets)), 1):
                token_start, body_start, token_end = token_offsets[[start, np.clip(row_ends[1], start, stop), stop]]
                pair = Pair(
                    np.concatenate([self._prefix_ids, tokens[token_start:body_start], self._suffix_ids]),
                    np.concatenate([tokens[body_start:token_end], self._suffix_ids]),
                )
                word_starts = token_offsets[start:stop]
                special_token_counts = len(self._prefix_ids) + (word_starts >= body_start) * len(self._suffix_ids)
                token_indices = word_starts - token_start + special_token_counts
                passages.append(Passage(int(row), number, pair, token_indices, terms[start:stop]))
        return passages

    def _tokenize_words(self, words: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each word's term, the concatenated token ids, and each word's offset in them."""
        words = words.dictionary_encode()
        distinct_words, word_indices = words.dictionary, words.indices.to_numpy()
        matches = self._index.postings.match(distinct_words, self._index.language)
        terms = np.full(len(distinct_words), NO_TERM)
        terms[compute_segment_ids(matches.starts)] = matches.terms
        # RoBERTa's tokens include the leading space.
        prefixed_words = [" " + word for word in distinct_words.to_pylist()]
        encodings = self._tokenizer.encode_batch_fast(prefixed_words, add_special_tokens=False)
        encoded_words = [encoding.ids[:_MAX_TOKENS_PER_WORD] or [0] for encoding in encodings]
        token_counts = np.array([len(token_ids) for token_ids in encoded_words], np.int64)
        flat_token_ids = np.array([token_id for token_ids in encoded_words for token_id in token_ids], np.int32)
        return (
            terms[word_indices],
            flat_token_ids[concatenate_ranges(compute_offsets(token_counts)[word_indices], token_counts[word_indices])],
            compute_offsets(token_counts[word_indices]),
        )

    def _find_boundaries(self, sentence_ends: np.ndarray, token_offsets: np.ndarray) -> list[int]:
        """Return the word indices of passage boundaries. A sentence is split only if it exceeds the passage limit."""
        boundaries = [sentence_ends[0]]
        while (start := boundaries[-1]) < sentence_ends[-1]:
            token_limit = token_offsets[start] + self._token_budget
            limit = min(start + MAX_PASSAGE_WORDS, token_offsets.searchsorted(token_limit, "right") - 1)
            sentence_end = sentence_ends[sentence_ends.searchsorted(limit, "right") - 1]
            boundaries.append(sentence_end if sentence_end > start else limit)
        return boundaries
