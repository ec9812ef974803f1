"""Tokenisation of untrusted text: special tokens in it stay text, and `max_tokens` bounds the cost."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lcerank.errors import InputError
from lcerank.nn.word_cache import WordTokenCache
from lcerank.text import sanitize_text

TokenIdArray = NDArray[np.int32]

_MAX_CACHED_TOKENS = 10_000_000
_MAX_CACHED_TEXTS = 20_000
_CHARACTER_BATCH_SIZE = 1 << 22
_MAX_WORD_LENGTH = 100  # WordPiece's limit, and so the most tokens that truncating a word can change.
# Characters per required token: tokenised initially, tokenised at most, and scanned at most.
_INITIAL_CHARACTERS_PER_TOKEN, _MAX_CHARACTERS_PER_TOKEN, _SCANNED_CHARACTERS_PER_TOKEN = 8, 24, 256
# Substrings that a tokeniser may encode identically at any length: a pattern, its replacement, and a probe text.
_COLLAPSIBLE_RUNS = (
    (re.compile("[ \t\r\n\xa0\u3000]{2,}"), " ", "a \t\r\n\xa0\u3000  b"),
    # WordPiece maps an overlong word to its unknown token, as it does a word with a letter outside its vocabulary.
    (re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9]{101,}"), "\N{CYRILLIC LETTER MULTIOCULAR O}", "a" * 101),
)


class EncodedText(NamedTuple):
    ids: TokenIdArray
    is_truncated: bool


class TruncatedText(NamedTuple):
    text: str
    token_count: int
    is_truncated: bool


class TextTokenizer:
    """Encodes with `tokenizer`, except that its special tokens and the added tokens in `template` are never matched."""

    def __init__(self, tokenizer: Tokenizer, splits_on_spaces: bool, template: str = "") -> None:
        tokenizer.encode_special_tokens = True
        self._tokenizer = tokenizer
        self._word_cache = WordTokenCache(tokenizer, splits_on_spaces)
        added_tokens = tokenizer.get_added_tokens_decoder()
        # The model emits its unknown token for ordinary text. Unigram does not expose which token that is.
        unknown_token = getattr(tokenizer.model, "unk_token", None)
        self._special_tokens = {
            token_id: token.content
            for token_id, token in added_tokens.items()
            if (token.special or (token.content in template and re.fullmatch(r"[<\[].+[>\]]", token.content)))
            and token.content != unknown_token
            and token.content.strip("<[]>").lower() != "unk"
        }
        self._is_special = np.zeros(max([tokenizer.get_vocab_size(), *added_tokens]) + 1, bool)
        self._is_special[list(self._special_tokens)] = True

    def encode(self, texts: Sequence[str], threads: int | None = 1) -> list[TokenIdArray]:
        """Return the ids of each text, without truncation."""
        encoded = self._word_cache.encode(texts, threads)
        if encoded and self._is_special.take(np.concatenate(encoded), mode="clip").any():
            return [self._split_special_tokens(ids)[0] for ids in encoded]
        return encoded

    def encode_template(self, parts: Sequence[str]) -> tuple[TokenIdArray, NDArray[np.int64]]:
        """Encode the concatenation of `parts`, in which template text (even indices) alternates with user text.

        Returns the ids and the character offset at which each token ends.
        """
        text = "".join(parts)
        ids, offsets = _encode_with_offsets(self._template_tokenizer, text)
        special_indices = np.flatnonzero(self._is_special.take(ids, mode="clip")).tolist()
        template_spans = list(itertools.pairwise(itertools.accumulate(map(len, parts), initial=0)))[::2]

        def is_in_template(index: int) -> bool:
            token, (start, end) = self._special_tokens[ids[index]], offsets[index]  # The span may include spaces.
            return any(token in text[max(start, first) : min(end, last)] for first, last in template_spans)

        trusted_indices = list(filter(is_in_template, special_indices))
        if trusted_indices == special_indices:
            return ids, offsets[:, 1]
        # User text contains a special token: encode everything between the template's own special tokens as text.
        id_chunks, end_chunks, start = [], [], 0
        for index in [*trusted_indices, len(ids)]:
            span = offsets[index : index + 1]
            stop = span[0, 0] if len(span) else len(text)
            text_ids, text_offsets = _encode_with_offsets(self._tokenizer, text[start:stop])
            text_ids, repeat_counts = self._split_special_tokens(text_ids)
            id_chunks += [text_ids, ids[index : index + 1]]
            end_chunks += [text_offsets[:, 1].repeat(repeat_counts) + start, span[:, 1]]
            start = span[0, 1] if len(span) else len(text)
        return np.concatenate(id_chunks), np.concatenate(end_chunks)

    def has_special_token(self, text: str) -> bool:
        return any(token in text for token in self._special_tokens.values())

    def truncate_text(self, text: str, max_tokens: int, keep_end: bool = False) -> TruncatedText:
        """Return the part of `text` that its first `max_tokens` tokens cover, or its last ones with `keep_end`."""
        for substring, is_truncated in self.iterate_substrings(require_string(text), max_tokens, keep_end):
            offsets = _encode_with_offsets(self._tokenizer, substring)[1]
            if not is_truncated or len(offsets) >= max_tokens + _MAX_WORD_LENGTH:
                break
        if len(offsets) <= max_tokens:
            return TruncatedText(substring, len(offsets), is_truncated)
        substring = substring[offsets[-max_tokens, 0] :] if keep_end else substring[: offsets[max_tokens - 1, 1]]
        return TruncatedText(substring, max_tokens, True)

    def iterate_substrings(self, text: str, max_tokens: int, keep_end: bool = False) -> Iterator[tuple[str, bool]]:
        """Yield increasingly long prefixes (suffixes with `keep_end`), and whether each may omit tokens of `text`."""

        def slice_text(source: str, characters_per_token: int) -> str:
            length = characters_per_token * (max_tokens + _MAX_WORD_LENGTH)
            return sanitize_text(source[-length:] if keep_end else source[:length])

        substring = slice_text(text, _INITIAL_CHARACTERS_PER_TOKEN)
        if len(substring) < len(text) and substring.count(" ") < len(substring) // 20:
            yield slice_text(text, 1), True  # Text without spaces often has a token or more for each character.
        yield substring, len(substring) != len(text)
        collapsed = scanned = slice_text(text, _SCANNED_CHARACTERS_PER_TOKEN)
        for pattern, replacement in self._collapsible_runs:
            collapsed = pattern.sub(replacement, collapsed)
        longer_substring = slice_text(collapsed, _MAX_CHARACTERS_PER_TOKEN)
        yield longer_substring, len(scanned) != len(text) or len(longer_substring) != len(collapsed)

    @cached_property
    def _collapsible_runs(self) -> list[tuple[re.Pattern[str], str]]:
        return [
            (pattern, replacement)
            for pattern, replacement, probe in _COLLAPSIBLE_RUNS
            if len({ids.tobytes() for ids in self.encode([probe, pattern.sub(replacement, probe)])}) == 1
        ]

    @cached_property
    def _template_tokenizer(self) -> Tokenizer:
        """A copy that matches special tokens: `encode_special_tokens` is not serialised."""
        return Tokenizer.from_str(self._tokenizer.to_str())

    def _split_special_tokens(self, ids: TokenIdArray) -> tuple[TokenIdArray, list[int] | int]:
        """Replace each special token by the tokens of its characters, and return how many ids each id became.

        `encode_special_tokens` misses the template's added tokens, and special tokens in a Unigram vocabulary.
        """
        if not self._is_special.take(ids, mode="clip").any():
            return ids, 1
        character_ids = {
            token_id: [
                token.id for char in self._special_tokens[token_id] for token in self._tokenizer.model.tokenize(char)
            ]
            for token_id in self._special_tokens.keys() & set(ids.tolist())
        }
        chunks = [character_ids.get(token_id, [token_id]) for token_id in ids.tolist()]
        return np.fromiter(itertools.chain.from_iterable(chunks), np.int32), list(map(len, chunks))


class TruncatingTokenizer:
    """Encodes up to `max_tokens` tokens of each text, with a cache. Thread-safe."""

    def __init__(self, tokenizer: TextTokenizer, max_tokens: int) -> None:
        self._tokenizer, self._max_tokens = tokenizer, max_tokens
        self._required_token_count = max_tokens + _MAX_WORD_LENGTH
        self.clear()

    def clear(self) -> None:
        self._cache: dict[str, TokenIdArray] = {}
        self._cached_character_count = 0

    def encode(self, texts: Sequence[str], threads: int | None) -> list[EncodedText]:
        # Texts are identified by `id`, because hashing a text takes time linear in its length.
        pending = {
            id(text): self._tokenizer.iterate_substrings(require_string(text), self._max_tokens) for text in texts
        }
        results: dict[int, EncodedText] = {}
        while substrings := {
            key: substring for key, iterator in pending.items() if (substring := next(iterator, None))
        }:
            encoded = self._encode_cached([substring for substring, _ in substrings.values()], threads)
            for (key, (_, is_truncated)), ids in zip(substrings.items(), encoded, strict=True):
                results[key] = EncodedText(ids[: self._max_tokens], is_truncated or len(ids) > self._max_tokens)
                if not is_truncated or len(ids) == self._required_token_count:
                    del pending[key]
        return [results[id(text)] for text in texts]

    def _encode_cached(self, substrings: list[str], threads: int | None) -> list[TokenIdArray]:
        cache = self._cache  # `clear` in another thread rebinds `_cache`, so this dict never loses entries.
        batch_size = max(_CHARACTER_BATCH_SIZE // (_INITIAL_CHARACTERS_PER_TOKEN * self._required_token_count), 1)
        for batch in itertools.batched(set(substrings).difference(cache), batch_size, strict=False):
            for substring, ids in zip(batch, self._tokenizer.encode(batch, threads), strict=True):
                cache[substring] = ids[: self._required_token_count].copy()
                self._cached_character_count += len(substring)
        if (
            len(cache) > min(_MAX_CACHED_TOKENS // self._required_token_count, _MAX_CACHED_TEXTS)
            or self._cached_character_count > _INITIAL_CHARACTERS_PER_TOKEN * _MAX_CACHED_TOKENS
        ):
            self.clear()
        return [cache[substring] for substring in substrings]


def truncate_to_scan_limit(text: str, max_tokens: int) -> str:
    """Return the prefix of `text` that can affect its first `max_tokens` tokens, without tokenising it."""
    return require_string(text)[: _SCANNED_CHARACTERS_PER_TOKEN * (max_tokens + _MAX_WORD_LENGTH) + 1]


def require_string(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"A query or a document must be a string; got {type(text).__name__}: {text!r:.60}.")
    return text


def _encode_with_offsets(tokenizer: Tokenizer, text: str) -> tuple[TokenIdArray, NDArray[np.int64]]:
    (encoding,) = tokenizer.encode_batch([text], add_special_tokens=False)  # Unlike `encode`, it releases the GIL.
    return np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int64).reshape(-1, 2)
