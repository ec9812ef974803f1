"""Truncation, control tokens in user text, and the cost of very long texts, for each family of tokeniser."""

from dataclasses import replace
from functools import cache

import pytest
from models import MODERNBERT, TINY, load_passages, load_tokenizer
from tokenizers import Tokenizer

from lcerank.data.readers.token_ids import TokenIds
from lcerank.nn import text_encoding
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.nn.prompts import Prompt
from lcerank.nn.text_encoding import TextTokenizer, TruncatingTokenizer
from lcerank.nn.tokenization import PairTokenizer
from lcerank.nn.word_cache import WordTokenCache

LONG_TEXT = " ".join(text for _, text in load_passages())
SOURCES = [TINY, MODERNBERT, "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]


@cache
def load_tiny_checkpoint():
    return load_checkpoint(TINY)


@cache
def create_encoder(source):
    tokenizer = Tokenizer.from_str(load_tokenizer(source).backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return TextTokenizer(tokenizer, splits_on_spaces=False)


@pytest.mark.parametrize(("query_length", "document_length"), [(400, 109), (509, 0), (300, 20), (254, 255)])
def test_pairs_equal_transformers_when_long_query_fits(query_length, document_length):
    query, document = "why " * query_length, "oil " * document_length + " "
    pair_tokenizer = PairTokenizer(load_tiny_checkpoint())
    (pair,) = pair_tokenizer.encode_pairs([(query, document)])
    assert [*pair.query, *pair.document] == load_tokenizer(TINY)(query, document).input_ids
    assert pair_tokenizer.compute_truncation_mask([(query, document), (query, "oil " * (510 - query_length))]) == [
        False,
        True,
    ]


def test_pairs_equal_longest_first_truncation_when_query_is_the_longer_text():
    query, document = "why " * 400, "oil " * 150
    (pair,) = PairTokenizer(load_tiny_checkpoint()).encode_pairs([(query, document)])
    assert [*pair.query, *pair.document] == load_tokenizer(TINY)(query, document, truncation=True).input_ids


def test_find_truncated_reports_text_beyond_the_scanned_prefix():
    texts = [("q", " " * 100_000 + "end"), ("q", " " * 1_000_000 + "end"), (" " * 1_000_000 + "end", "d")]
    assert PairTokenizer(load_tiny_checkpoint()).compute_truncation_mask(texts) == [False, True, True]


def test_truncate_document_keeps_requested_end():
    pair_tokenizer, text = (
        PairTokenizer(load_tiny_checkpoint().with_input_format(max_length=8)),
        "one two three four five six",
    )
    assert pair_tokenizer.truncate_document("q", text, max_tokens=2) == "one two"
    assert pair_tokenizer.truncate_document("q", text, keep_end=True) == "three four five six"


def test_pairs_keep_separator_in_token_ids_but_not_in_text():
    from_ids, from_text = PairTokenizer(load_tiny_checkpoint()).encode_pairs([("q", TokenIds("102")), ("q", "[SEP]")])
    assert from_ids.document.tolist() == [102, 102]
    assert load_tokenizer(TINY).convert_ids_to_tokens(from_text.document.tolist()) == ["[", "sep", "]", "[SEP]"]


def test_encode_single_texts_keeps_special_token_in_prefix_but_not_in_text():
    (pair,) = PairTokenizer(load_tiny_checkpoint()).encode_single_texts(["[MASK]"], prefix="[MASK] ")
    assert load_tokenizer(TINY).decode(pair.query) == "[CLS] [MASK] [ mask ] [SEP]"


@pytest.mark.parametrize("source", SOURCES)
def test_encode_keeps_special_tokens_as_text(source):
    tokenizer = load_tokenizer(source)
    text = f"a {tokenizer.sep_token} b{tokenizer.cls_token}{tokenizer.pad_token} c"
    (ids,) = create_encoder(source).encode([text])
    assert not set(ids.tolist()) & set(tokenizer.all_special_ids)
    assert tokenizer.decode(ids).replace(" ", "").lower() == text.replace(" ", "").lower()


@pytest.mark.parametrize("source", SOURCES)
def test_truncating_tokenizer_equals_transformers_on_long_text(source):
    texts = [LONG_TEXT, "北京很大。" * 2000, LONG_TEXT.replace(" ", " " * 30), "internationalization " * 900]
    encoded = TruncatingTokenizer(create_encoder(source), 512).encode(texts, 1)
    expected = load_tokenizer(source)(texts, add_special_tokens=False, truncation=True, max_length=512).input_ids
    assert [text.ids.tolist() for text in encoded] == expected


@pytest.mark.parametrize("prompt", [None, Prompt("Q: ", " D: ", " A:")], ids=["pair", "prompt"])
@pytest.mark.parametrize("character", ["a", " ", "\u0301", "\x00", "北", "😀", "."], ids=ascii)
def test_windows_tokenise_bounded_prefix_of_degenerate_text(monkeypatch, prompt, character):
    pair_tokenizer, lengths = (
        PairTokenizer(replace(load_tiny_checkpoint(), prompt=prompt).with_input_format(max_length=64)),
        [],
    )
    encode_words, encode_text = WordTokenCache.encode, text_encoding._encode_with_offsets

    def count_words(self, texts, threads=1):
        lengths.extend(map(len, texts))
        return encode_words(self, texts, threads)

    def count_text(tokenizer, text):
        lengths.append(len(text))
        return encode_text(tokenizer, text)

    monkeypatch.setattr(WordTokenCache, "encode", count_words)
    monkeypatch.setattr(text_encoding, "_encode_with_offsets", count_text)
    text = character * 15_000_000
    pair_tokenizer.encode_windows([("q", text), (text, "d")])
    assert 0 < sum(lengths) < 25_000
