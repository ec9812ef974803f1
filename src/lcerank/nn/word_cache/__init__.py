"""A cache of each word's tokens, for tokenizers whose tokens never span a space."""

import itertools
import string
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from lcerank.data.ragged import batch_segments, compute_offsets
from lcerank.nn.word_cache.table import MAX_INPUT_BYTES, WordTable
from lcerank.parallel import map_parallel, resolve_thread_count

_MIN_CHARACTERS_PER_THREAD = 1_000  # About half a millisecond of work.


class WordTokenCache:
    """Encodes as `tokenizer` does, without special tokens. With `splits_on_spaces`, it caches each word."""

    def __init__(self, tokenizer: Tokenizer, splits_on_spaces: bool) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.get_added_tokens_decoder().values()
        splits_on_spaces = splits_on_spaces and all(len(token.content.split()) == 1 for token in added_tokens)
        # BERT isolates each punctuation character, so "word," and "word." need no entries of their own.
        isolates_punctuation = (
            isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and all(token.special and tokenizer.encode_special_tokens for token in added_tokens)
        )
        self._isolated_bytes = string.punctuation.encode() if isolates_punctuation else b""
        self._table = WordTable(self._isolated_bytes) if splits_on_spaces else None

    def encode(self, texts: Sequence[str], threads: int | None = 1) -> list[NDArray[np.int32]]:
        """Return the token ids of each text. Lone surrogates are dropped. Thread-safe."""
        utf8_texts = [text.encode(errors="ignore") for text in texts]
        if self._table is None:
            return self._tokenize_uncached(utf8_texts, threads)
        offsets = compute_offsets([len(text) for text in utf8_texts])
        chunks = [utf8_texts[block] for block in batch_segments(offsets, MAX_INPUT_BYTES // 2)]
        return [ids for chunk in chunks for ids in self._encode_by_word(chunk, threads)]

    def _encode_by_word(self, texts: list[bytes], threads: int | None) -> list[NDArray[np.int32]]:
        while (table := self._table) and sum(map(len, texts)) <= MAX_INPUT_BYTES:
            if (encoded := table.encode(texts, lambda words: self._tokenize_uncached(words, threads))) is not None:
                return encoded
            self._table = WordTable(self._isolated_bytes)
        return self._tokenize_uncached(texts, threads)

    def _tokenize_uncached(self, texts: list[bytes], threads: int | None) -> list[NDArray[np.int32]]:
        shard_count = min(sum(map(len, texts)) // _MIN_CHARACTERS_PER_THREAD, len(texts))
        if shard_count < 2 or (shard_count := min(shard_count, resolve_thread_count(threads))) < 2:
            return self._tokenize_shard(texts) if texts else []
        encoded: list[NDArray[np.int32]] = [np.empty(0, np.int32)] * len(texts)
        shards = map_parallel(
            self._tokenize_shard, [texts[start::shard_count] for start in range(shard_count)], threads
        )
        for start, shard in enumerate(shards):
            encoded[start::shard_count] = shard
        return encoded

    def _tokenize_shard(self, texts: list[bytes]) -> list[NDArray[np.int32]]:
        # A batch of one pre-tokenised sequence runs on this thread, without the GIL.
        sequence = [text.decode() for text in texts]
        (encoding,) = self._tokenizer.encode_batch([sequence], is_pretokenized=True, add_special_tokens=False)
        token_ids = np.array(encoding.ids, dtype=np.int32)
        offsets = np.searchsorted(np.array(encoding.word_ids), np.arange(len(texts) + 1)).tolist()
        return [token_ids[start:stop] for start, stop in itertools.pairwise(offsets)]
