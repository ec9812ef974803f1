import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import TINY, compute_reference_scores, create_pairs

from lcerank import Corpus, Groups, Recipe, Reranker, Run, train

QUERY = "what is the capital of france"
ANSWER = "paris is the capital of france"
FILLER = "the old mill stood beside a quiet stream and nobody came there".split()  # noqa: SIM905


def create_filler(word_count):
    return " ".join(FILLER[i % len(FILLER)] for i in range(word_count))


@pytest.fixture(scope="module")
def windowed_reranker():
    return Reranker.load(TINY, precision="fp32", max_length=51, windows="max")


def test_score_equals_maximum_over_windows_that_repeat_title(windowed_reranker):
    words = (
        f"{create_filler(70)} {ANSWER} {create_filler(33)}".split()
    )  # One token each. A window holds 40 body tokens.
    expected = compute_reference_scores(
        TINY, [(QUERY, " ".join(["travel notes", *words[i : i + 40]])) for i in (0, 30, 60, 69)]
    )
    document = {"title": "travel notes", "text": " ".join(words)}
    assert windowed_reranker.score([(QUERY, "short"), (QUERY, document)])[1] == pytest.approx(expected.max(), abs=1e-4)
    assert expected.argmax() > 0


@given(title_length=st.integers(0, 60), body_length=st.integers(0, 300), query_length=st.integers(0, 60))
def test_encode_windows_respects_max_length_and_covers_body(windowed_reranker, title_length, body_length, query_length):
    tokenizer = windowed_reranker.members[0].pair_tokenizer
    document = tokenizer.join_fields({"title": "title " * title_length, "text": " ".join(map(str, range(body_length)))})
    (windows,) = tokenizer.encode_windows([("query " * query_length, document)])
    assert max(map(len, windows)) <= 51
    assert len({token for window in windows for token in window.document}) == body_length + bool(title_length) + 1


def test_score_is_unchanged_by_windows_when_document_fits():
    texts = [(query, {"title": "A title", "text": text[:300]}) for query, text in create_pairs(6)]
    np.testing.assert_array_equal(Reranker.load(TINY, windows="max").score(texts), Reranker.load(TINY).score(texts))


def test_rerank_finds_late_answer_only_with_windows():
    corpus = Corpus.from_documents(
        {"late": f"{create_filler(10_000)} {ANSWER}", "near": "the capital of spain is madrid"}
    )
    run = Run.from_dict({"q": {"late": 1, "near": 2}})
    for windows, expected_top in ("first", "near"), ("max", "late"):
        reranked = Reranker.load(TINY, max_length=32, windows=windows).rerank(run, corpus, {"q": QUERY})
        assert next(iter(reranked.to_dict()["q"])) == expected_top


def test_train_uses_best_window_loss_and_saves_windows_setting(tmp_path):
    texts = [f"{create_filler(200)} france has a capital", f"{create_filler(90)} {ANSWER} {create_filler(90)}"]
    groups = Groups(Corpus.from_documents(dict(enumerate(texts))), ["q"], [QUERY], [np.array([0])], [np.array([1])])
    settings = {"max_length": 51, "windows": "max", "precision": "fp32"}
    result = train(groups, tmp_path / "m", Recipe(model=TINY, max_groups=1, pointwise_weight=0, **settings))

    positive, negative = Reranker.load(TINY, **settings).score([(QUERY, text) for text in texts])
    assert result.history[0]["loss"] == pytest.approx(np.logaddexp(positive, negative) - positive, abs=1e-4)
    assert Reranker.load(tmp_path / "m").members[0].input_format.windows == "max"
