"""Splits UTF-8 text into words, directly from Arrow's buffers.

Spaced scripts follow the word breaks of Unicode's annex 29, as Lucene does. Scripts written without spaces give
overlapping character bigrams.
"""

import unicodedata
from functools import cache

import numpy as np
import pyarrow as pa
from numba import njit, uint64

from lcerank.jit import compile_kernel

# Character kinds, as bit flags. `_LETTER << _JOIN_SHIFT` is `_JOINS_LETTERS`, and likewise for `_DIGIT`.
_LETTER, _DIGIT, _CONNECTOR, _UNSPACED, _JOINS_LETTERS, _JOINS_DIGITS, _MARK = 1, 2, 4, 8, 32, 64, 16
_JOIN_SHIFT = 5
_IN_WORD = _LETTER | _DIGIT | _CONNECTOR

_KIND_BY_CATEGORY = {
    **dict.fromkeys(["Lu", "Ll", "Lt", "Lm", "Lo", "Nl"], _LETTER),
    **dict.fromkeys(["Mn", "Mc", "Me", "Cf"], _MARK),
    "Nd": _DIGIT,
    "Pc": _CONNECTOR,
}
_KIND_BY_CHARACTERS = {
    ".'‘’․﹒＇．": _JOINS_LETTERS | _JOINS_DIGITS,
    ":·״‧﹕：": _JOINS_LETTERS,
    ",;٫٬": _JOINS_DIGITS,
    "\u200b": 0,  # The zero-width space is the one format character that separates.
    "\uff9e\uff9f\u0e33\u0eb3": _MARK,  # Letters by category, which belong to the character before them.
}
_UNSPACED_RANGES = [
    (0x0E00, 0x0EFF),  # Thai, Lao
    (0x1000, 0x109F),  # Myanmar
    (0x1100, 0x115F),  # Hangul: the first part of a decomposed syllable
    (0x1780, 0x17FF),  # Khmer
    (0x3000, 0x9FFF),  # Kana, Bopomofo, Han
    (0xAC00, 0xD7AF),  # Hangul
    (0xF900, 0xFAFF),  # Han, compatibility forms
    (0xFF66, 0xFFDC),  # Kana and Hangul, half width
]


@cache
def _build_kind_table() -> np.ndarray:
    """Return the character kind of every code point."""
    kinds = np.zeros(0x110000, np.uint8)
    kinds[:0x20000] = [_KIND_BY_CATEGORY.get(unicodedata.category(chr(code_point)), 0) for code_point in range(0x20000)]
    for first, last in _UNSPACED_RANGES:
        script = kinds[first : last + 1]
        script[script == _LETTER] = _UNSPACED
    kinds[0x1160:0x1200] = _MARK  # the rest of a decomposed Hangul syllable
    kinds[0x20000:0x40000] = _UNSPACED  # rare Han
    kinds[0xE0000:0xE01F0] = _MARK  # tags and variation selectors
    for characters, kind in _KIND_BY_CHARACTERS.items():
        kinds[[ord(character) for character in characters]] = kind
    return kinds


def get_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return read-only views of a large_string array's bytes and offsets."""
    _, offsets, data = strings.buffers()
    views = np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    for view in views:
        view.flags.writeable = False
    return views


def split_words(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the unnormalised words of `texts`, a large_string array, and the word count of each text."""
    data, offsets = get_buffers(texts)
    byte_count = int(offsets[-1] - offsets[0])
    # A character is in at most two bigrams, and a word takes two bytes unless it ends its text.
    word_data = np.empty(2 * byte_count, np.uint8)
    word_offsets = np.empty(byte_count // 2 + len(texts) + 1, np.int64)
    word_counts = np.empty(len(texts), np.int64)
    word_count = _write_words(data, offsets, _build_kind_table(), word_data, word_offsets, word_counts)
    return pa.LargeStringArray.from_buffers(
        word_count, pa.py_buffer(word_offsets), pa.py_buffer(word_data)
    ), word_counts


@compile_kernel
def _write_words(
    data: np.ndarray,
    offsets: np.ndarray,
    kinds: np.ndarray,
    word_data: np.ndarray,
    word_offsets: np.ndarray,
    word_counts: np.ndarray,
) -> int:
    word_count = output_offset = word_offsets[0] = 0
    for text_index in range(len(word_counts)):
        offset, stop = offsets[text_index], offsets[text_index + 1]
        word_counts[text_index] = 0
        bigram_end = offset
        while offset < stop:
            start = offset
            kind, offset = _decode_character(data, offset, stop, kinds)
            end = offset
            if kind & _IN_WORD:
                while end < stop:
                    next_kind, next_end = _decode_character(data, end, stop, kinds)
                    if next_kind & _IN_WORD:
                        kind = next_kind
                    elif not (
                        next_kind & kind << _JOIN_SHIFT and _decode_character(data, next_end, stop, kinds)[0] == kind
                    ):
                        break
                    end = next_end
                offset = end
            elif kind == _UNSPACED:
                next_kind, next_end = _decode_character(data, offset, stop, kinds)
                if next_kind == _UNSPACED:
                    end = bigram_end = next_end
                elif bigram_end == offset:  # A character is a word by itself only if no bigram contains it.
                    continue
            else:
                continue
            for byte in range(start, end):
                word_data[uint64(output_offset)] = data[uint64(byte)]
                output_offset += 1
            word_count += 1
            word_counts[text_index] += 1
            word_offsets[word_count] = output_offset
    return word_count


@njit(forceinline=True)
def _decode_character(data: np.ndarray, offset: int, stop: int, kinds: np.ndarray) -> tuple[int, int]:
    """Return the kind of the character at `offset` (0 at `stop`), and its end offset including combining marks."""
    kind, start = 0, offset
    while offset < stop:
        code_point, byte_count = int(data[uint64(offset)]), 1
        if code_point >= 0x80:
            byte_count = 2 + (code_point >= 0xE0) + (code_point >= 0xF0)
            code_point = code_point & 0x7F >> byte_count
            for byte in range(offset + 1, offset + byte_count):
                code_point = code_point << 6 | data[uint64(byte)] & 0x3F
        if offset == start:
            kind = kinds[uint64(code_point)]
        elif code_point < 0x80 or kinds[uint64(code_point)] != _MARK:
            break
        offset += byte_count
    return kind, offset
