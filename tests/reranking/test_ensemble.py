from dataclasses import replace

import numpy as np
import pytest
from models import MINILM, TINY, compute_reference_scores, create_pairs

from lcerank import Corpus, Reranker, Run
from lcerank.errors import InputError, ModelError
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.nn.saving import save_model
from lcerank.reranking.ensemble import _QUESTIONS_AND_ANSWERS

TEXTS = [(query, text[:200]) for query, text in create_pairs(8)]


@pytest.fixture(scope="module")
def ensemble():
    return Reranker.load([TINY, MINILM], precision="fp32")


def save_rescaled_model(directory, factor, shift):
    checkpoint = load_checkpoint(TINY)
    head = {"classifier.weight": checkpoint.weights["classifier.weight"] * factor}
    head["classifier.bias"] = checkpoint.weights["classifier.bias"] * factor + shift
    save_model(replace(checkpoint, weights=checkpoint.weights | head), directory, False)
    return directory


def test_score_equals_mean_of_standardised_member_scores_for_any_batch(ensemble):
    fixed_pairs = [
        (question, answer) for question in _QUESTIONS_AND_ANSWERS for answer in _QUESTIONS_AND_ANSWERS.values()
    ]
    members = [
        np.split(compute_reference_scores(model, fixed_pairs + TEXTS), [len(fixed_pairs)]) for model in (TINY, MINILM)
    ]
    expected = np.mean(
        [(scores - fixed_scores.mean()) / fixed_scores.std() for fixed_scores, scores in members], axis=0
    )
    np.testing.assert_allclose(ensemble.score(TEXTS), expected, atol=1e-4)
    np.testing.assert_allclose(ensemble.score(TEXTS[3:4]), expected[3:4], atol=1e-4)


def test_score_is_invariant_to_member_logit_scale(ensemble, tmp_path):
    rescaled_ensemble = Reranker.load([save_rescaled_model(tmp_path / "m", 100, -50), MINILM], precision="fp32")
    np.testing.assert_allclose(rescaled_ensemble.score(TEXTS), ensemble.score(TEXTS), atol=1e-4)


def test_rerank_equals_rank_scores(ensemble):
    documents = [text for _, text in TEXTS]
    run = Run.from_dict({"q": dict.fromkeys(map(str, range(8)), 1.0)})
    reranked = ensemble.rerank(run, Corpus.from_documents(dict(enumerate(documents))), {"q": "the mean"})
    assert reranked.scores == pytest.approx([hit.score for hit in ensemble.rank("the mean", documents)], abs=1e-5)


def test_load_raises_on_empty_list_or_constant_member(tmp_path):
    with pytest.raises(InputError, match="empty"):
        Reranker.load([])
    with pytest.raises(ModelError, match="same score"):
        Reranker.load([TINY, save_rescaled_model(tmp_path / "m", 0, 1)])
