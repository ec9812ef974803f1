"""Text analysis: words become terms as in Anserini for English, or by a Snowball stemmer for other languages."""

import re
import unicodedata
from collections.abc import Iterable

import pyarrow as pa
import Stemmer

from lcerank.errors import InputError
from lcerank.retrieval.lexical.words import split_words

ENGLISH = "english"

_STOP_WORDS = """a an and are as at be but by for if in into is it no not of on or such
that the their then there these they this to was will with"""
STOP_WORDS = frozenset(_STOP_WORDS.split())

# Soft hyphens, joiners, direction marks, variation selectors, and the dot that folding leaves on a Turkish İ.
_INVISIBLE_CHARACTER_PATTERN = re.compile(
    "[\xad\u061c\u200c-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff\U000e0000-\U000e01ef]|(?<=i)\u0307"
)

# PyStemmer accepts several names for a language, so a language with extra rules is listed under all of them.
_ENGLISH_NAMES = (ENGLISH, "en", "eng", "porter")
_TURKISH_NAMES = ("turkish", "tr", "tur")
_ELISIONS = {
    ("french", "fr", "fre", "fra"): "[cdjlmnst]|qu|jusqu|lorsqu|puisqu|quoiqu",
    ("italian", "it", "ita"): "[cdlmstv]|gl|un|(?:a|da|de|ne|su|co|que)ll|quest",
    ("catalan", "ca", "cat"): "[dlmnst]",
}


def normalize_language(language: str) -> str:
    """Validate `language`, a Snowball name or ISO 639 code, and return the form that an index stores."""
    name = str(language).strip().lower()
    try:
        Stemmer.Stemmer(name)
    except KeyError, UnicodeError:
        names = ", ".join(algorithm for algorithm in Stemmer.algorithms() if "porter" not in algorithm)
        raise InputError(
            f"No stemmer for `language` {language!r}. Chinese, Japanese, Korean and other text is "
            f"searchable without one: omit `language`, or pass the name or ISO 639 code of one of {names}."
        ) from None
    return ENGLISH if name in _ENGLISH_NAMES else name


def analyse(text: str, language: str = ENGLISH) -> list[str]:
    """Return the index terms of `text`, in order."""
    words, _ = split_words(pa.array([text], pa.large_string()))
    return [term for term in analyse_words(words.to_pylist(), normalize_language(language)) if term]


def analyse_words(words: Iterable[str], language: str) -> list[str]:
    """Return each word's term, or "" for a word that is not indexed. `language` is from `normalize_language`."""
    is_english = language == ENGLISH
    stem = Stemmer.Stemmer("porter" if is_english else language, 0).stemWord  # A stemmer is not thread-safe.
    stop_words = STOP_WORDS if is_english else frozenset()
    if language in _TURKISH_NAMES:  # I lowercases to a dotless ı, and an apostrophe precedes the suffixes of a name.
        words = (_fold_word(unicodedata.normalize("NFKC", word).replace("I", "ı")).partition("'")[0] for word in words)
    words = [word.lower() if word.isascii() else _fold_word(word) for word in words]
    if is_english:
        words = [word.removesuffix("'s") for word in words]
    for names, articles in _ELISIONS.items():
        if language in names:
            words = [re.sub(f"^(?:{articles})'", "", word) if "'" in word else word for word in words]
    return [
        "" if word in stop_words or not word.strip("_") else stem(word) if len(word) > 2 else word for word in words
    ]


def _fold_word(word: str) -> str:
    """Normalise the case, width, ligatures, apostrophes and accent encoding of `word`."""
    word = _INVISIBLE_CHARACTER_PATTERN.sub("", unicodedata.normalize("NFKC", word).casefold())
    return word.replace("’", "'").replace("‘", "'")
