import models
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import compute_reference_scores, create_pairs, load_passages, save_random_model
from sentence_transformers import CrossEncoder
from transformers import AutoTokenizer

from lcerank import Recipe, Reranker, train
from lcerank.data.readers.token_ids import TokenIds
from lcerank.errors import InputError

TEXTS = [*create_pairs(6), ("long", " ".join(text for _, text in load_passages())), ("a b  ", " 北京\n Crème ")]
TEXT_FRAGMENTS = [" ", " ", "\n", "\u00a0", "\u0301", "北", "</", "un", "able", "'s", "é", "▁"]


@pytest.fixture(
    scope="module",
    params=[("roberta", {}), ("xlm-roberta", {}), ("electra", {"embedding_size": 64}), ("electra", {})],
    ids=["roberta", "xlm-roberta", "electra", "electra with a projection"],
)
def model(request, tmp_path_factory):
    model_type, settings = request.param
    return save_random_model(tmp_path_factory.mktemp("model"), model_type, **settings)


@pytest.fixture(scope="module")
def reranker_and_tokenizer(model):
    return Reranker.load(model, precision="fp32"), AutoTokenizer.from_pretrained(model)


def test_score_equals_transformers(model, reranker_and_tokenizer):
    expected = compute_reference_scores(model, TEXTS)
    np.testing.assert_allclose(reranker_and_tokenizer[0].score(TEXTS), expected, atol=1e-4)
    np.testing.assert_allclose(Reranker.load(model, precision="fp16").score(TEXTS), expected, atol=0.02)


@given(texts=st.tuples(*[st.lists(st.sampled_from(TEXT_FRAGMENTS), min_size=1).map("".join)] * 2))
def test_encode_pairs_equals_transformers_token_ids(reranker_and_tokenizer, texts):
    reranker, tokenizer = reranker_and_tokenizer
    (pair,) = reranker.members[0].pair_tokenizer.encode_pairs([texts])
    assert [*pair.query, *pair.document] == tokenizer(*texts).input_ids


def test_scores_equal_transformers_when_token_ids_contain_padding(model, reranker_and_tokenizer):
    reranker, tokenizer = reranker_and_tokenizer
    texts = f"a {tokenizer.pad_token} b", f"c{tokenizer.pad_token} d{tokenizer.sep_token}"
    pair = [TokenIds(" ".join(map(str, tokenizer.encode(text, add_special_tokens=False)))) for text in texts]
    np.testing.assert_allclose(reranker.score([pair]), compute_reference_scores(model, [texts]), atol=1e-4)


def test_trained_model_scores_equally_in_sentence_transformers(model, tmp_path):
    train(models.create_groups(), tmp_path / "m", Recipe(model=model, max_groups=4, learning_rate=1e-3))
    scores = Reranker.load(tmp_path / "m", precision="fp32").score(TEXTS)
    np.testing.assert_allclose(CrossEncoder(str(tmp_path / "m")).predict(TEXTS), scores, atol=1e-4)


def test_load_raises_when_max_length_includes_roberta_position_offset(tmp_path):
    with pytest.raises(InputError, match="8 to 512"):
        Reranker.load(save_random_model(tmp_path, "roberta"), max_length=514)
