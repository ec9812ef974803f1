import itertools
import json
import math
import time
from dataclasses import replace

import models
import numpy as np
import pytest
import torch
from models import HEADLESS_BERT, TINY, compute_reference_scores, create_pairs, save_random_model
from sentence_transformers import CrossEncoder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lcerank.cli import main
from lcerank.config.recipe import Recipe
from lcerank.config.runtime import DEFAULT_RUNTIME
from lcerank.data import Corpus, Groups, Run
from lcerank.errors import DivergedError, InputError
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.reranking.finetuning.dev import Dev
from lcerank.reranking.finetuning.schedule import create_schedule
from lcerank.reranking.finetuning.time_estimate import estimate_training_time
from lcerank.reranking.finetuning.train import train
from lcerank.reranking.reranker import Reranker
from lcerank.reranking.scorer import Scorer
from lcerank.training import loop
from lcerank.training.replicas import ModelReplicas

GROUPS = models.create_groups(16)
SHORT_RECIPE = Recipe(model=TINY, max_groups=10, max_length=48)


def create_dev():
    """Return the training queries as dev queries. Document i is relevant to query i."""
    rows = range(len(GROUPS))
    run = Run.from_dict({f"q{i}": {f"d{j}": 1.0 for j in rows} for i in rows})
    queries = dict(zip(GROUPS.query_ids, GROUPS.queries, strict=True))
    return Dev(run, GROUPS.corpus, queries, {f"q{i}": {f"d{i}": 1} for i in rows})


def evaluate_on_dev(model, dev):
    return dev.compute_metric(Reranker.load(model).rerank(dev.run, dev.corpus, dev.queries), SHORT_RECIPE)


def set_evaluation_steps(monkeypatch, *steps):
    target = "lcerank.reranking.finetuning.task.create_schedule"
    monkeypatch.setattr(target, lambda *args: replace(create_schedule(*args), evaluation_steps=steps))


def record_learning_rates(monkeypatch):
    """Return a list that receives the learning rate of each training step."""
    learning_rates, apply_gradients = [], ModelReplicas.apply_gradients
    monkeypatch.setattr(
        ModelReplicas, "apply_gradients", lambda *args: learning_rates.append(args[1]) or apply_gradients(*args)
    )
    return learning_rates


def select_tiny_backend():
    return select_backend(load_checkpoint(TINY).config, "cpu", "auto", 1)


@pytest.mark.parametrize("loss", ["lce", "pointwise"])
def test_train_teaches_a_plain_bert_to_rank(tmp_path, loss):
    dev = create_dev()
    recipe = SHORT_RECIPE.replace(model=HEADLESS_BERT, loss=loss, max_groups=800, learning_rate=1e-3)
    result = train(GROUPS, tmp_path / "m", recipe, dev=dev)
    assert (result.groups, result.pairs, result.best_step) == (800, 6400, 200)
    assert evaluate_on_dev(tmp_path / "m", dev) == pytest.approx(result.history[-1]["nDCG@10"], abs=0.03)
    assert result.history[-1]["nDCG@10"] > 0.7  # A random order gives 0.28.


@pytest.mark.cuda
def test_train_teaches_a_model_to_rank_on_cuda(tmp_path):
    dev = create_dev()
    recipe = SHORT_RECIPE.replace(model=save_random_model(tmp_path / "start"), max_groups=2400, learning_rate=1e-3)
    train(GROUPS, tmp_path / "m", recipe, dev=dev, device="cuda")
    assert evaluate_on_dev(tmp_path / "m", dev) > 0.7


@pytest.mark.parametrize("model", [TINY, HEADLESS_BERT])
def test_saved_model_matches_transformers_and_sentence_transformers(tmp_path, model):
    train(GROUPS, tmp_path / "m", SHORT_RECIPE.replace(model=model, max_length=96))
    texts = create_pairs(12)
    scores = Reranker.load(tmp_path / "m", precision="fp32").score(texts)
    np.testing.assert_allclose(compute_reference_scores(tmp_path / "m", texts), scores, atol=1e-4)
    np.testing.assert_allclose(CrossEncoder(str(tmp_path / "m")).predict(texts), scores, atol=1e-4)


def test_train_saves_the_initial_weights_when_they_are_best_on_dev(tmp_path):
    mislabelled_groups = replace(GROUPS, positives=[[(i + 1) % len(GROUPS)] for i in range(len(GROUPS))])
    dev = create_dev()
    result = train(
        mislabelled_groups, tmp_path / "m", SHORT_RECIPE.replace(max_groups=200, learning_rate=1e-3), dev=dev
    )
    assert result.best_step == 0
    assert result.history[0]["nDCG@10"] > result.history[-1]["nDCG@10"]
    torch.testing.assert_close(load_checkpoint(tmp_path / "m").weights, load_checkpoint(TINY).weights, atol=0, rtol=0)


def test_train_is_deterministic_for_a_seed(tmp_path):
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        train(GROUPS, tmp_path / name, SHORT_RECIPE.replace(seed=seed), device="cpu", threads=2)
    first, repeated, reseeded = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert first == repeated != reseeded


def test_saved_model_uses_its_training_input_format(tmp_path):
    documents = Corpus.from_documents([{"id": word, "url": word, "text": f"about {word}"} for word in ("cats", "dogs")])
    groups = Groups(documents, ["q"], ["cats"], [np.array([0], np.int32)], [np.array([1], np.int32)])
    train(groups, tmp_path / "m", SHORT_RECIPE.replace(max_length=16, fields=("url", "text"), separator="token"))
    corpus = Corpus.from_documents([{"id": "d", "url": "here", "title": "unused", "text": "word " * 99}])
    run = Reranker.load(tmp_path / "m", precision="fp32").rerank(Run.from_dict({"q": {"d": 1}}), corpus, {"q": "what"})
    assert run.scores == pytest.approx(
        compute_reference_scores(tmp_path / "m", [("what", "here [SEP]" + " word" * 10)]), abs=1e-4
    )


def test_saved_model_contains_no_path_credential_or_user_text(tmp_path):
    start = save_random_model(tmp_path / "private-start")
    for name in "config.json", "tokenizer_config.json":
        settings = json.loads((start / name).read_text())
        (start / name).write_text(json.dumps(settings | {"_name_or_path": str(start), "token": "hf_secret"}))
    train(GROUPS, tmp_path / "m", SHORT_RECIPE.replace(model=start))
    content = b"".join(path.read_bytes() for path in (tmp_path / "m").iterdir())
    for private in "private-start", str(tmp_path), "hf_secret", GROUPS.queries[0]:
        assert private.encode() not in content


def test_train_replaces_a_model_only_with_overwrite(tmp_path):
    train(GROUPS, tmp_path / "m", SHORT_RECIPE)
    with pytest.raises(InputError, match="--overwrite"):
        train(GROUPS, tmp_path / "m", SHORT_RECIPE)
    train(GROUPS, tmp_path / "m", SHORT_RECIPE.replace(max_length=24), overwrite=True)
    assert Reranker.load(tmp_path / "m").members[0].input_format.max_length == 24


def test_train_saves_nothing_after_a_non_finite_loss(tmp_path):
    with pytest.raises(DivergedError, match=r"not finite.*--learning-rate"):
        train(GROUPS, tmp_path / "m", SHORT_RECIPE.replace(learning_rate=1e30))
    assert not list(tmp_path.iterdir())


def test_train_saves_nothing_when_all_scores_are_equal(tmp_path):
    with pytest.raises(DivergedError, match="every pair has the same score"):
        train(GROUPS, tmp_path / "m", SHORT_RECIPE.replace(learning_rate=1.0, max_groups=200))
    assert not list(tmp_path.iterdir())


def test_train_saves_the_initial_weights_after_divergence_with_dev(tmp_path, capsys):
    result = train(GROUPS, tmp_path / "m", SHORT_RECIPE.replace(learning_rate=1e30), dev=create_dev())
    assert (result.diverged_at, result.best_step) == (2, 0)
    assert "diverged by step 2: the loss is not finite. The starting weights are saved" in capsys.readouterr().err
    torch.testing.assert_close(load_checkpoint(tmp_path / "m").weights, load_checkpoint(TINY).weights, atol=0, rtol=0)
    json.dumps(result.history, allow_nan=False)


def test_train_command_saves_the_last_checkpoint_and_fails_after_late_divergence(tmp_path, monkeypatch, capsys):
    step_numbers, step_2_weights, train_step = itertools.count(1), {}, loop.train_step

    def diverge_at_step_4(task, batch, learning_rate):
        step = next(step_numbers)
        if step == 3:
            step_2_weights.update(task.model.copy_weights())
        return train_step(task, batch, math.inf if step == 4 else learning_rate)

    set_evaluation_steps(monkeypatch, 2, 6)
    monkeypatch.setattr(loop, "train_step", diverge_at_step_4)
    GROUPS.save(tmp_path / "groups")
    options = f"--model {TINY} --max-groups 24 --max-length 48".split()
    assert main(["train", str(tmp_path / "groups"), "-o", str(tmp_path / "m"), *options]) == 1
    assert "diverged by step 5: the loss is not finite. The weights of step 2 are saved" in capsys.readouterr().err
    torch.testing.assert_close(load_checkpoint(tmp_path / "m").weights, step_2_weights, atol=0, rtol=0)


def test_deadline_compresses_the_schedule_only_when_necessary(tmp_path, monkeypatch):
    learning_rates = record_learning_rates(monkeypatch)
    for clock in "monotonic", "perf_counter":
        monkeypatch.setattr(time, clock, lambda: float(len(learning_rates)))  # One second per step.
    result = train(GROUPS, tmp_path / "short", SHORT_RECIPE.replace(max_groups=4000, learning_rate=1e-4), seconds=10)
    assert (result.steps, result.groups, result.best_step) == (11, 44, 11)
    assert learning_rates == pytest.approx([0, *np.linspace(1e-4, 0, 10)], abs=2e-6)

    train(GROUPS, tmp_path / "a", SHORT_RECIPE, seconds=100)
    train(GROUPS, tmp_path / "b", SHORT_RECIPE)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_tensorboard_events_match_the_history(tmp_path):
    result = train(GROUPS, tmp_path / "m", SHORT_RECIPE, dev=create_dev(), tensorboard=tmp_path / "logs")
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    for tag, name, steps in ("train/loss", "loss", [1, 2, 3]), ("dev/nDCG@10", "nDCG@10", [0, 3]):
        expected = {step: result.history[step][name] for step in steps}
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected)
    with pytest.raises(InputError, match="inside the model directory"):
        train(GROUPS, tmp_path / "n", SHORT_RECIPE, tensorboard=tmp_path / "n/logs")


@pytest.mark.parametrize(("teacher", "teacher_seconds"), [(None, 0), (TINY, 40 * 8 / 64)])
def test_time_estimate_extrapolates_from_timed_steps_and_scored_pairs(monkeypatch, teacher, teacher_seconds):
    steps, scored_pairs, score = record_learning_rates(monkeypatch), [], Scorer.score_pairs
    monkeypatch.setattr(Scorer, "score_pairs", lambda scorer, texts: scored_pairs.extend(texts) or score(scorer, texts))
    monkeypatch.setattr(time, "perf_counter", lambda: len(steps) + len(scored_pairs) / 64)

    estimate = estimate_training_time(
        GROUPS, SHORT_RECIPE.replace(max_groups=40, max_length=16, teacher=teacher), DEFAULT_RUNTIME
    )

    assert steps == [0] * (1 + 3)  # One warm-up step, then 3 seconds of the 10 steps.
    assert (estimate.group_count, estimate.scoring_rate) == (40, 64)
    # Dev evaluation scores the top 20 of 50 queries, before and after training.
    assert estimate.training_seconds == 10 + 2 * 50 * 20 / 64 + teacher_seconds


@pytest.mark.parametrize(("queries", "groups"), [(30, 300), (300, 1_000), (1_500, 3_000), (100_000, 20_000)])
def test_default_schedule_scales_with_query_count_and_bounds_evaluation_cost(queries, groups):
    schedule = create_schedule(Recipe(), queries, select_tiny_backend())
    assert schedule.group_count == groups
    assert schedule.evaluation_steps[-1] == schedule.step_count
    assert (len(schedule.evaluation_steps) + 1) * schedule.max_dev_queries * 20 <= groups * 8


def test_learning_rate_warms_up_then_decays_linearly():
    backend = select_tiny_backend()
    schedule = create_schedule(Recipe(max_groups=400, learning_rate=1.0), 9, backend)
    assert [schedule.get_learning_rate(step) for step in (1, 5, 10, 55, 100)] == pytest.approx(
        [0.1, 0.5, 1, 46 / 91, 1 / 91]
    )


def test_default_learning_rate_is_lower_with_few_queries():
    backend = select_tiny_backend()
    learning_rates = [
        create_schedule(Recipe(), queries, backend).peak_learning_rate for queries in (10, 125, 500, 10**6)
    ]

    assert learning_rates == pytest.approx([5e-5, 7.5e-5, 1.5e-4, 1.5e-4])
    assert create_schedule(Recipe(learning_rate=1e-3), 10, backend).peak_learning_rate == 1e-3


@pytest.mark.parametrize(("model", "initial_fraction"), [(TINY, 0.25), (HEADLESS_BERT, 0)])
def test_start_weight_interpolates_only_with_an_initial_reranker(tmp_path, model, initial_fraction):
    recipe = SHORT_RECIPE.replace(model=model, learning_rate=1e-3)
    train(GROUPS, tmp_path / "trained", recipe)
    train(GROUPS, tmp_path / "averaged", recipe.replace(start_weight=0.25))

    initial, trained, averaged = (
        load_checkpoint(path).weights["0.qkv.weight"] for path in (model, tmp_path / "trained", tmp_path / "averaged")
    )
    assert (trained - initial).abs().max() > 1e-3
    torch.testing.assert_close(averaged, initial_fraction * initial + (1 - initial_fraction) * trained)
