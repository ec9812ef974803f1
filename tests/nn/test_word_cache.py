from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import TINY, load_passages
from tokenizers import Tokenizer

from lcerank.nn.checkpoint import read_model_metadata
from lcerank.nn.word_cache import WordTokenCache

TEXT_FRAGMENTS = [" ", " ", "\n", "\u00a0", "\u0301", "\u0338", "Σ", "北", "[SEP]", "un", "able", "é", "\x00", "x" * 60]
TEXT_FRAGMENTS += ["new york", "c++", *"'.=#`"]
TEXTS = st.lists(st.sampled_from(TEXT_FRAGMENTS) | st.text(max_size=4)).map("".join)


@pytest.fixture(scope="module", params=[[], ["unable", "c++"], ["new york"]], ids=["plain", "words", "phrase"])
def tokenizer(request):
    tokenizer = Tokenizer.from_str(read_model_metadata(TINY).tokenizer.to_str())
    tokenizer.add_tokens(request.param)
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.fixture(scope="module")
def cache(tokenizer):
    return WordTokenCache(tokenizer, splits_on_spaces=True)


def assert_same_tokens(tokenizer, cache, texts, threads=1):
    expected = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    assert [ids.tolist() for ids in cache.encode(texts, threads)] == expected


@settings(max_examples=300)
@given(texts=st.lists(TEXTS, max_size=3))
def test_encode_matches_tokenizer(tokenizer, cache, texts):
    assert_same_tokens(tokenizer, cache, texts)


def test_encode_matches_tokenizer_from_concurrent_callers_with_parallel_misses(tokenizer):
    cache, texts = WordTokenCache(tokenizer, splits_on_spaces=True), [text for _, text in load_passages()]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: assert_same_tokens(tokenizer, cache, texts[start::3], threads=3), [0, 1, 2, 0]))


def test_encode_tokenises_each_word_once_regardless_of_punctuation():
    tokenizer = Tokenizer.from_str(read_model_metadata(TINY).tokenizer.to_str())
    tokenizer.encode_special_tokens = True
    cache = WordTokenCache(tokenizer, splits_on_spaces=True)
    with mock.patch.object(cache, "_tokenize_uncached", wraps=cache._tokenize_uncached) as tokenize:
        cache.encode(["otters, otters swim.", "swim"])
        cache.encode(["swim, otters."])

    assert [call.args[0] for call in tokenize.call_args_list] == [[b"otters", b",", b"swim", b"."]]


@pytest.mark.parametrize("limit", ["_MAX_WORDS", "_MAX_STORED_BYTES"])
def test_encode_replaces_a_full_table(limit, monkeypatch):
    monkeypatch.setattr(f"lcerank.nn.word_cache.table.{limit}", 10)
    tokenizer = read_model_metadata(TINY).tokenizer
    cache = WordTokenCache(tokenizer, splits_on_spaces=True)
    for number in range(50):
        assert_same_tokens(tokenizer, cache, [f"the {number} and {number * 1000}"])

    assert cache._table._word_count[0] < 15


def test_encode_splits_or_bypasses_input_over_the_table_limit(tokenizer, cache, monkeypatch):
    monkeypatch.setattr("lcerank.nn.word_cache.MAX_INPUT_BYTES", 200)
    assert_same_tokens(tokenizer, cache, [text for passage in load_passages()[:20] for text in passage])
