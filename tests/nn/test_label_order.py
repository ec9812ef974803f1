import numpy as np
import pytest
import torch
from models import create_pairs, edit_json, load_reference, save_random_model

from lcerank import Reranker
from lcerank.errors import ModelError
from lcerank.nn.label_order import reduce_to_relevance_logit


def reduce_labels(logits, config):
    tensors = {"head.bias": torch.tensor(logits)}
    reduce_to_relevance_logit(tensors, "head", config)
    return tensors["head.bias"].tolist()


@pytest.mark.parametrize(
    "labels",
    [
        *("relevant,not_relevant", "Relevant,Irrelevant", "RELEVANT,Non-Relevant", "relevant,other", "yes,no"),
        *("True,False", "POSITIVE,NEGATIVE", "match,no match", "match,mismatch", "entailment,not_entailment"),
        *("related,unrelated", "LABEL_1,LABEL_0", "1,0", "1,-1", "on-topic,off-topic", "is_duplicate,not_duplicate"),
    ],
)
def test_keep_relevance_logit_follows_label_names_in_either_order(labels):
    positive, negative = labels.split(",")
    assert reduce_labels([5.0, 2.0], {"id2label": {"0": positive, "1": negative}}) == [3]
    assert reduce_labels([2.0, 5.0], {"id2label": {"0": negative, "1": positive}}) == [3]
    assert reduce_labels([5.0, 2.0], {"label2id": {positive: 0, negative: 1}}) == [3]


def test_keep_relevance_logit_negates_single_negative_label():
    assert reduce_labels([2.0], {"id2label": {"0": "irrelevant"}}) == [-2]
    assert reduce_labels([2.0], {"id2label": {"0": "score"}}) == [2]


@pytest.mark.parametrize("settings", [{}, {"hidden_act": "relu"}], ids=["packed", "transformers"])
def test_load_follows_id2label_and_raises_on_unknown_labels(tmp_path, settings):
    model = save_random_model(tmp_path, num_labels=2, id2label={0: "relevant", 1: "not_relevant"}, **settings)
    logits = load_reference(model)[1](create_pairs(4)).detach()
    scores = Reranker.load(model, precision="fp32").score(create_pairs(4))
    np.testing.assert_allclose(scores, logits[:, 0] - logits[:, 1], atol=1e-4)
    edit_json(model / "config.json", id2label={0: "cat", 1: "dog"})
    with pytest.raises(ModelError, match="id2label"):
        Reranker.load(model)
