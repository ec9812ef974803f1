"""What a column's name says about its contents."""

import re
from functools import lru_cache

SPLIT_BY_ALIAS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("dev", "validation", "valid", "val", "development"), "dev"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_HELD_OUT_SPLITS = {"eval": "dev", "evaluation": "dev", "holdout": "test", "heldout": "test"}
_WORD = re.compile(r"[A-Z]{2,}s\b|[A-Z]+(?![a-z])|[^\W\d_][^\W\dA-Z_]*|\d+")
_MAX_NAME_LENGTH = 200


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Return `name` without letter case, spaces and punctuation, except for the underscore of `_id`."""
    return "_" * name.strip().startswith("_") + re.sub(r"[\W_]", "", name).casefold()


def singularize(word: str) -> str:
    return re.sub(r"(?<=..)ies$", "y", word) if word.endswith("ies") else re.sub(r"(?<=.[^su])s$", "", word)


@lru_cache(maxsize=1024)
def split_words(name: str) -> tuple[str, ...]:
    """Return the singular, lower-case words of `name`. The last word is the one that says what the column holds."""
    # Annotation tools store the answers to the question "label" as label.responses or label.value.
    name = re.sub(r"\.(responses|value)$|\s*\([^()]*\)$", "", name[:_MAX_NAME_LENGTH])
    return tuple(singularize(word.casefold()) for word in _WORD.findall(name))


def make_word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def get_head_word(name: str) -> str:
    """Return the last word of `name` that is not a number, or "" if there is none."""
    return next((word for word in reversed(split_words(name)) if not word.isdecimal()), "")


def has_any_word(name: str, words: frozenset[str]) -> bool:
    return not words.isdisjoint(split_words(name))


@lru_cache(maxsize=256)
def parse_split(text: str) -> str | None:
    """Return "train", "dev" or "test" for a cell such as Training or test_set, or for a column name such as is_test."""
    key = "".join(word for word in split_words(text) if word not in ("is", "in", "set", "split", "data"))
    return SPLIT_BY_ALIAS.get(key) or _HELD_OUT_SPLITS.get(key)


def is_metadata_name(name: str) -> bool:
    """Return whether `name` is like category or view_count. A form's question is not, whatever its last word."""
    nouns = [word for word in split_words(name) if word not in _UNIT_WORDS and not word.isdecimal()]
    return 0 < len(nouns) <= 4 and nouns[-1] in METADATA_WORDS and not (len(nouns) > 1 and name.endswith("?"))


_UNIT_WORDS = make_word_set("count total code utc iso on by")
QUERY_WORDS = make_word_set("query question topic search qry ask asked")
ANSWER_WORDS = make_word_set("answer response reply completion output")
PASSAGE_WORDS = make_word_set("context ctx passage document doc chunk paragraph evidence")
POSITIVE_WORDS = make_word_set("pos positive relevant chosen gold golden reference expected truth correct")
NEGATIVE_WORDS = make_word_set(
    "neg negative irrelevant rejected wrong incorrect bad distractor non not impossible unanswerable"
)
# A system's output, which is not a label.
PREDICTION_WORDS = make_word_set("retrieved retrieval predicted prediction pred suggestion generated actual candidate")
RANK_WORDS = make_word_set("rank ranking position pos order slot distance")
CLICK_WORDS = make_word_set("click clicked ctr purchase purchased conversion converted dwell")
JUDGMENT_WORDS = CLICK_WORDS | make_word_set(
    "grade label relevance relevancy relevant rel judgment judgement score rating match similarity correct verdict"
)
ID_WORDS = make_word_set("id uuid guid key idx index no nr num number row unnamed sku asin isbn hash")
# Attributes of a record, a query or a document. An unread column with such a name is not taken for a judgment,
# unless its values say that it is one. Any other name is judged by its values alone, so an omission is safe.
METADATA_WORDS = make_word_set(
    "category subcategory topic subject section tag keyword intent domain department team group folder collection "
    "language lang locale country region market source url link path file filename page title name author owner "
    "user customer agent assignee requester email session example annotator rater judge assessor worker channel "
    "date time timestamp year month day at created updated modified version published active draft public "
    "archived deleted note comment explanation rationale reason brand color colour size price currency stock product "
    "length token word start end offset view priority difficulty model dataset audience platform device synthesizer "
    "area theme company organization publisher chapter genre city char character edited locale site sprache kategorie "
    "thema autor quelle datum langue catégorie categorie auteur idioma categoria categoría tema fecha lingua taal"
)
# These name a category of the query or the document, or a judgment of the pair.
CLASS_WORDS = make_word_set("type qtype class kind status state level")
