"""A compiled hash table from UTF-8 words to their token ids. Splitting and joining in Python would starve a GPU."""

import itertools
import secrets
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lcerank.data.ragged import compute_offsets
from lcerank.jit import compile_kernel

MAX_INPUT_BYTES = 1 << 19

_MAX_WORDS, _MAX_STORED_BYTES = 250_000, 1 << 22  # Checked before each call, which may add up to MAX_INPUT_BYTES.
_SLOT_BITS = 20
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SPACE = ord(" ")


class WordTable:
    """Words are separated by spaces, and each of `isolated_bytes` is a word by itself. Thread-safe."""

    def __init__(self, isolated_bytes: bytes) -> None:
        self._is_delimiter = np.isin(np.arange(256), [*isolated_bytes, _SPACE])
        self._seed = np.uint64(secrets.randbits(64))  # Which words share a slot is unpredictable.
        self._lock = threading.Lock()
        # The operating system allocates these arrays' pages as they are written.
        self._slots = np.zeros(1 << _SLOT_BITS, np.int32)  # Word ids, which start at 1. 0 is an empty slot.
        self._word_count = np.zeros(1, np.int64)
        self._bytes = np.zeros(_MAX_STORED_BYTES + MAX_INPUT_BYTES, np.uint8)
        # By word id. A token start of 0 marks a word that is not yet tokenised.
        self._byte_ends, self._token_starts, self._token_counts = np.zeros(
            (3, _MAX_WORDS + MAX_INPUT_BYTES + 1), np.int32
        )
        self._token_ids, self._token_end = np.zeros(1 << 16, np.int32), 1

    def encode(
        self, texts: list[bytes], tokenize: Callable[[list[bytes]], list[NDArray[np.int32]]]
    ) -> list[NDArray[np.int32]] | None:
        """Return the token ids of `texts`, or None if the table is full. `tokenize` encodes the new words."""
        data, offsets = np.frombuffer(b"".join(texts), np.uint8), compute_offsets([len(text) for text in texts])
        word_ids, word_offsets = np.empty(len(data), np.int64), np.zeros_like(offsets)
        with self._lock:
            if self._word_count[0] > _MAX_WORDS or self._byte_ends[self._word_count[0]] > _MAX_STORED_BYTES:
                return None
            storage = self._slots, self._word_count, self._bytes, self._byte_ends
            _intern_words(data, offsets, self._is_delimiter, self._seed, *storage, word_ids, word_offsets)
            word_ids = word_ids[: word_offsets[-1]]
            new_ids = np.unique(word_ids[self._token_starts.take(word_ids) == 0])
        if len(new_ids):  # Outside the lock, because `tokenize` may wait for pool threads that need it.
            stored, bounds = (
                self._bytes.data,
                (self._byte_ends[new_ids - 1].tolist(), self._byte_ends[new_ids].tolist()),
            )
            self._store_tokens(
                new_ids, tokenize([stored[start:stop].tobytes() for start, stop in zip(*bounds, strict=True)])
            )
        with self._lock:
            token_ids = np.empty(self._token_counts.take(word_ids).sum(), np.int32)
            _gather_tokens(
                word_ids, word_offsets, self._token_starts, self._token_counts, self._token_ids, token_ids, offsets
            )
        return [token_ids[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]

    def _store_tokens(self, word_ids: NDArray[np.int64], encoded: list[NDArray[np.int32]]) -> None:
        offsets = compute_offsets([len(ids) for ids in encoded])
        with self._lock:
            start, self._token_end = self._token_end, self._token_end + int(offsets[-1])
            if self._token_end > len(self._token_ids):
                self._token_ids = np.resize(self._token_ids, 2 * self._token_end)
            np.concatenate(encoded, out=self._token_ids[start : self._token_end])
            self._token_counts[word_ids] = np.diff(offsets)
            self._token_starts[word_ids] = start + offsets[:-1]


@compile_kernel
def _intern_words(
    data: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    is_delimiter: NDArray[np.bool_],
    seed: np.uint64,
    slots: NDArray[np.int32],
    word_count: NDArray[np.int64],
    stored_bytes: NDArray[np.uint8],
    byte_ends: NDArray[np.int32],
    word_ids: NDArray[np.int64],
    word_offsets: NDArray[np.int64],
) -> None:
    """Write the ids of text i's words to `word_ids[word_offsets[i]:word_offsets[i + 1]]`, inserting new words."""
    output_index = 0
    for text in range(len(offsets) - 1):
        start, text_end = offsets[text], offsets[text + 1]
        while start < text_end:
            if data[start] == _SPACE:
                start += 1
                continue
            end, word_hash = start + 1, (seed ^ data[start]) * _HASH_MULTIPLIER
            if not is_delimiter[data[start]]:
                while end < text_end and not is_delimiter[data[end]]:
                    word_hash = (word_hash ^ data[end]) * _HASH_MULTIPLIER
                    end += 1
            length, slot = end - start, np.int64(word_hash >> np.uint64(64 - _SLOT_BITS))
            while slots[slot]:
                stored_start, matched = byte_ends[slots[slot] - 1], 0
                if byte_ends[slots[slot]] - stored_start == length:
                    while matched < length and stored_bytes[stored_start + matched] == data[start + matched]:
                        matched += 1
                    if matched == length:
                        break
                slot = (slot + 1) & (len(slots) - 1)
            if not slots[slot]:
                stored_start = byte_ends[word_count[0]]
                for index in range(length):
                    stored_bytes[stored_start + index] = data[start + index]
                word_count[0] += 1
                slots[slot], byte_ends[word_count[0]] = word_count[0], stored_start + length
            word_ids[output_index] = slots[slot]
            output_index += 1
            start += length
        word_offsets[text + 1] = output_index


@compile_kernel
def _gather_tokens(
    word_ids: NDArray[np.int64],
    word_offsets: NDArray[np.int64],
    token_starts: NDArray[np.int32],
    token_counts: NDArray[np.int32],
    stored_tokens: NDArray[np.int32],
    token_ids: NDArray[np.int32],
    token_offsets: NDArray[np.int64],
) -> None:
    """Write the tokens of text i's words to `token_ids[token_offsets[i]:token_offsets[i + 1]]`."""
    output_index = 0
    for text in range(len(word_offsets) - 1):
        for word_id in word_ids[word_offsets[text] : word_offsets[text + 1]]:
            for index in range(token_counts[word_id]):
                token_ids[output_index] = stored_tokens[token_starts[word_id] + index]
                output_index += 1
        token_offsets[text + 1] = output_index
