import pickle
from statistics import fmean, pstdev

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import TINY, load_passages

from lcerank.data import Corpus, Run
from lcerank.errors import InputError
from lcerank.reranking.policy import Policy
from lcerank.reranking.reranker import Reranker
from lcerank.retrieval.tags import normalize_tag

QUERY, TEXTS = load_passages()[3][0], [text for _, text in load_passages()[:12]]
FIRST_STAGE_SCORES = [7.0, 3.5, 9.0, 1.0, 8.5, 2.0, 6.0, 0.5, 4.0, 5.0, 3.0, 0.0]
distinct_scores = st.lists(st.integers(-50, 50), min_size=2, max_size=12, unique=True)


@pytest.fixture(scope="module")
def reranker():
    loaded = Reranker.load(TINY, precision="fp32")
    loaded.policy = Policy(depth=5, blend=0.3)
    return loaded


def test_rank_blends_top_depth_and_keeps_first_stage_order_below(reranker):
    ranking = sorted(range(12), key=lambda i: -FIRST_STAGE_SCORES[i])
    logits, retrieval_scores = (
        reranker.score([(QUERY, TEXTS[i]) for i in ranking[:5]]).tolist(),
        [FIRST_STAGE_SCORES[i] for i in ranking[:5]],
    )
    rescaled = [
        fmean(logits) + pstdev(logits) * (score - fmean(retrieval_scores)) / pstdev(retrieval_scores)
        for score in retrieval_scores
    ]

    hits = reranker.rank(QUERY, TEXTS, first_stage_scores=FIRST_STAGE_SCORES)

    assert dict(hits[:5]) == pytest.approx(
        {i: 0.7 * x + 0.3 * y for i, x, y in zip(ranking, logits, rescaled, strict=False)}
    )
    assert [hit.index for hit in hits[5:]] == ranking[5:]


def test_rank_ignores_policy_without_first_stage_scores(reranker):
    assert dict(reranker.rank(QUERY, TEXTS)) == dict(enumerate(reranker.score([(QUERY, text) for text in TEXTS])))


def test_rerank_equals_rank_order_unless_policy_is_overridden(reranker):
    corpus, run = (
        Corpus.from_documents(dict(enumerate(TEXTS))),
        Run.from_dict({"q": dict(enumerate(FIRST_STAGE_SCORES))}),
    )

    def get_order(**settings):
        return list(map(int, reranker.rerank(run, corpus, {"q": QUERY}, **settings).to_dict()["q"]))

    assert get_order() == [hit.index for hit in reranker.rank(QUERY, TEXTS, first_stage_scores=FIRST_STAGE_SCORES)]
    assert get_order(depth=12, blend=0) == [hit.index for hit in reranker.rank(QUERY, TEXTS)] != get_order()
    assert get_order(blend=1) == sorted(range(12), key=lambda i: -FIRST_STAGE_SCORES[i])


@pytest.mark.filterwarnings("ignore:.*were fitted for")
@pytest.mark.parametrize(
    ("tag", "is_applied"), [("my-engine", True), ("other", False), (None, True), ("first_stage", True)]
)
def test_rank_and_rerank_apply_the_policy_unless_the_tag_differs(reranker, monkeypatch, tmp_path, tag, is_applied):
    blended, unblended = reranker.rank(QUERY, TEXTS, first_stage_scores=FIRST_STAGE_SCORES), reranker.rank(QUERY, TEXTS)
    expected = [hit.index for hit in (blended if is_applied else unblended)]
    monkeypatch.setattr(reranker, "policy", reranker.policy.replace(first_stage=normalize_tag("my-engine")))
    Run.from_dict({"q": dict(enumerate(FIRST_STAGE_SCORES))}).write(tmp_path / "run", tag=tag)

    hits = reranker.rank(QUERY, TEXTS, first_stage_scores=FIRST_STAGE_SCORES, first_stage=tag)
    run = reranker.rerank(Run.read(tmp_path / "run"), Corpus.from_documents(dict(enumerate(TEXTS))), {"q": QUERY})

    assert [hit.index for hit in hits] == list(map(int, run.to_dict()["q"])) == expected


@given(distinct_scores, st.floats(0.01, 1000), st.floats(-1000, 1000))
def test_blend_is_invariant_to_first_stage_scale(retrieval_scores, factor, shift):
    policy, logits = Policy(blend=0.4), np.sin(np.arange(len(retrieval_scores)))

    rescaled = policy.compute_final_scores(logits, np.array(retrieval_scores) * factor + shift)

    np.testing.assert_allclose(rescaled, policy.compute_final_scores(logits, retrieval_scores), atol=1e-6)


@given(distinct_scores)
def test_blend_follows_other_scores_when_one_input_is_constant(scores):
    policy, ties = Policy(blend=0.5), np.ones(len(scores))

    assert policy.compute_final_scores(ties, scores).argsort().tolist() == np.argsort(scores).tolist()
    assert policy.compute_final_scores(scores, ties).argsort().tolist() == np.argsort(scores).tolist()


@pytest.mark.parametrize("scores", [[1.0], [1.0, float("nan")], [1.0, None], ["high", "low"], 3, [[1, 2]]])
def test_rank_raises_on_invalid_first_stage_scores(reranker, scores):
    with pytest.raises(InputError, match="one finite number for each of the 2 documents"):
        reranker.rank(QUERY, TEXTS[:2], first_stage_scores=scores)


@pytest.mark.parametrize("settings", [{"blend": 1.5}, {"blend": float("nan")}, {"depth": 0}, {"depth": 2.5}])
def test_policy_raises_on_out_of_range_depth_or_blend(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Policy().replace(**settings)


def test_pickle_preserves_policy(reranker):
    assert pickle.loads(pickle.dumps(reranker)).policy == Policy(depth=5, blend=0.3)
