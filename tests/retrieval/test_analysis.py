import unicodedata

import pyarrow as pa
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from lcerank.retrieval import analyse
from lcerank.retrieval.lexical.analysis import STOP_WORDS
from lcerank.retrieval.lexical.words import split_words


def get_words(text):
    return split_words(pa.array([text], pa.large_string()))[0].to_pylist()


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("The Running DOGS", "run dog"),
        ("state-of-the-art—really", "state art realli"),
        ("3.14 and 1,000.50, 7.", "3.14 1,000.50 7"),
        ("don't don’t", "don't don't"),
        ("the king's men, KING’S, kings', it's", "king men king king"),
        ("'quoted' “words”", "quot word"),
        ("us os gas", "us os ga"),
        ("U.S.A. example.com v1.x a..b", "u.s.a example.com v1 x b"),
        ("IL-6 p53 x/y read_file ____", "il 6 p53 x y read_fil"),
        ("", ""),
    ],
)
def test_analyse_matches_anserini_on_english(text, terms):
    assert analyse(text) == terms.split()


def test_analyse_removes_lucene_stop_words():
    assert len(STOP_WORDS) == 33
    assert analyse(" ".join(STOP_WORDS).upper() + " what") == ["what"]


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("北京大学", "北京 京大 大学"),
        ("猫，狗狗。", "猫 狗狗"),
        ("BERT模型于2018年", "bert 模型 型于 2018 年"),
        ("東京タワーへ", "東京 京タ タワ ワー ーへ"),
        ("한국어 책", "한국 국어 책"),
        ("𠮷野家", "𠮷野 野家"),
        ("น้ำดี", "น้ําดี"),
    ],
)
def test_analyse_returns_bigrams_for_unspaced_scripts(text, terms):
    assert analyse(text) == terms.split()


@pytest.mark.parametrize("text", ["naïve café Ångström", "Привет мир", "हिन्दी भाषा", "مَرْحَبًا بك", "שָׁלוֹם עולם"])
def test_split_words_keeps_combining_marks_in_words(text):
    assert get_words(f"«{text}»") == text.split()


@pytest.mark.parametrize(
    ("variant", "canonical"),
    [
        *[(unicodedata.normalize("NFD", text), text) for text in ["café Việt", "한국어", "がぎぐ"]],
        ("ＢＥＲＴ　２０１８", "bert 2018"),
        ("ｶﾞｲﾄﾞ", "ガイド"),
        ("ﬁnal", "final"),
        ("\ufeffhy\xadphen\u200e", "hyphen"),
        ("two\xa0more\u200bwords", "two more words"),
        ("STRASSE ΟΔΟΣ МИР İstanbul", "straße οδος мир istanbul"),
        ("good😀dog❤️", "good dog"),
    ],
)
def test_analyse_returns_same_terms_for_equivalent_spellings(variant, canonical):
    assert analyse(variant) == analyse(canonical) != []


@settings(max_examples=500)
@given(st.text("aé1٣_.,;:'’- \u0301", max_size=12))
def test_split_words_matches_unicode_word_breaks(text):
    letter, digit = r"\p{WB=ALetter}\p{M}*", r"\p{WB=Numeric}\p{M}*"
    shared_joiners = r"\p{WB=MidNumLet}\p{WB=Single_Quote}"
    word = (
        rf"(?:{letter}(?:[\p{{WB=MidLetter}}{shared_joiners}]\p{{M}}*(?={letter}))?"
        rf"|{digit}(?:[\p{{WB=MidNum}}{shared_joiners}]\p{{M}}*(?={digit}))?|_\p{{M}}*)+"
    )
    assert get_words(text) == regex.findall(word, text)


@given(st.lists(st.text() | st.text("a 中𠮷.'\u0301"), min_size=1))
def test_split_words_never_joins_adjacent_texts(texts):
    words, word_counts = split_words(pa.array(["skipped", *texts], pa.large_string())[1:])
    assert words.to_pylist() == [word for text in texts for word in get_words(text)]
    assert word_counts.tolist() == [len(get_words(text)) for text in texts]
