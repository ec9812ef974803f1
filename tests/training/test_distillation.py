import json
from dataclasses import replace

import models
import numpy as np
import pytest
from models import HEADLESS_BERT, TINY, compute_reference_scores, save_random_model

from lcerank.config.recipe import Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Groups
from lcerank.errors import InputError, ModelError
from lcerank.reranking.finetuning.distillation import Teacher, compute_teacher_scores
from lcerank.reranking.finetuning.task import CrossEncoderTask
from lcerank.reranking.finetuning.train import train
from lcerank.reranking.reranker import Reranker
from lcerank.reranking.scorer import Scorer

GROUPS = models.create_groups(6)


def test_teacher_scores_are_mean_logits_computed_once_and_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("lcerank.reranking.finetuning.distillation._PAIRS_PER_BLOCK", 8)
    monkeypatch.setattr("lcerank.nn.backends.selection.NATIVE_BF16", False)
    counts, stream = [], Scorer.score_in_chunks
    monkeypatch.setattr(Scorer, "score_in_chunks", lambda *args: counts.append(args[1]) or stream(*args))
    groups = replace(GROUPS, negatives=[pool[: 1 + i] for i, pool in enumerate(GROUPS.negatives)])
    names, recipe = [TINY, save_random_model(tmp_path / "other")], Recipe(group_size=4, seed=3)
    teachers = [Teacher(name, RuntimeConfig(device="cpu")) for name in names]

    scores = compute_teacher_scores(teachers, groups, recipe, 12)

    samples = groups.sample_groups(3, 0, 12, 4, "ranked")
    pairs = [(query, text) for query, rows in samples for text in groups.corpus.get_texts(rows)]
    flat_scores = np.concatenate(
        [group_scores[: len(rows)] for group_scores, (_, rows) in zip(scores, samples, strict=True)]
    )
    np.testing.assert_allclose(
        flat_scores, np.mean([compute_reference_scores(name, pairs) for name in names], axis=0), atol=1e-4
    )
    np.testing.assert_array_equal(compute_teacher_scores(teachers, groups, recipe, 12), scores)
    assert sum(counts) == 2 * len(set(pairs)) < 2 * len(pairs)


@pytest.mark.parametrize(("label_weight", "follows_the_teacher"), [(0, True), (1, False)])
def test_label_weight_selects_between_teacher_and_incorrect_labels(tmp_path, label_weight, follows_the_teacher):
    mislabelled_groups = replace(GROUPS, positives=[[(i + 1) % 6] for i in range(6)], negatives=[[i] for i in range(6)])
    recipe = Recipe(model=HEADLESS_BERT, teacher=TINY, label_weight=label_weight, max_length=24, learning_rate=1e-3)
    train(mislabelled_groups, tmp_path / "m", recipe.replace(max_groups=120))

    texts = GROUPS.corpus.get_texts(np.arange(6))
    pairs = [(query, texts[(i + other) % 6]) for i, query in enumerate(GROUPS.queries) for other in (0, 1)]
    relevant_scores, mislabelled_scores = Reranker.load(tmp_path / "m").score(pairs).reshape(6, 2).T
    assert ((relevant_scores > mislabelled_scores) == follows_the_teacher).sum() >= 5


def test_train_raises_on_a_teacher_without_a_ranking_head(tmp_path):
    with pytest.raises(ModelError, match="no trained ranking head"):
        train(GROUPS, tmp_path / "m", Recipe(model=TINY, teacher=HEADLESS_BERT))
    with pytest.raises(InputError, match=r"`teacher` must be a Hugging Face name or a model directory"):
        Recipe(teacher=[TINY, 3])
    assert not list(tmp_path.iterdir())


def test_teacher_requires_the_same_vocabulary_for_token_id_input(tmp_path):
    line = {"qry": {"qid": "q", "query": [2054]}, "pos": [{"pid": "a", "passage": [2054, 2003]}]}
    (tmp_path / "ids.jsonl").write_text(json.dumps(line | {"neg": [{"pid": "b", "passage": [4937]}]}))
    groups, other = Groups.read(tmp_path / "ids.jsonl"), save_random_model(tmp_path / "other")
    scores = compute_teacher_scores([Teacher(TINY, RuntimeConfig(device="cpu"))], groups, Recipe(group_size=2), 1)
    np.testing.assert_allclose(
        scores[0], compute_reference_scores(TINY, [("what", "what is"), ("what", "cat")]), atol=0.1
    )

    tokenizer = other / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text(encoding="utf-8").replace('"cat":', '"not-a-cat":'), encoding="utf-8")
    with pytest.raises(InputError, match=r"token ids, but teacher=.* has a different vocabulary"):
        train(groups, tmp_path / "m", Recipe(model=TINY, teacher=other))


@pytest.mark.parametrize("sampling", ["ranked", "uniform"])
def test_teacher_scores_align_with_the_sampled_batch(sampling):
    groups = models.create_groups(16)
    recipe = Recipe(model=TINY, teacher=TINY, sampling=sampling, group_size=3, max_groups=4)
    task = CrossEncoderTask(groups, recipe, RuntimeConfig(device="cpu", threads=1))
    (teacher,) = task.teachers

    task.precompute_targets()

    scores = [example.teacher_score for group in task.sample_batch(1) for example in group]
    expected = teacher.scorer.score_pairs([pair for group in task.sample_texts(0, 4) for pair in group])
    np.testing.assert_allclose(scores, expected, atol=0.1)
    other_recipe = recipe.replace(sampling={"ranked": "uniform", "uniform": "ranked"}[sampling])
    assert not np.allclose(compute_teacher_scores([teacher], groups, other_recipe, 4).ravel(), scores, atol=0.1)
