import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import models
import pytest
from models import TINY, save_random_model
from training.test_loop import create_dev, set_evaluation_steps

import lcerank
from lcerank.cli import main
from lcerank.config.recipe import Recipe
from lcerank.config.settings import POSITIVE, declare_setting
from lcerank.errors import InputError
from lcerank.reranking.finetuning.task import CrossEncoderTask
from lcerank.reranking.finetuning.train import train
from lcerank.training import loop

GROUPS = models.create_groups(16)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    model = save_random_model(tmp_path_factory.mktemp("model"), num_hidden_layers=2)
    return Recipe(model=model, max_groups=24, group_size=3, max_length=24, learning_rate=1e-3, dropout="on")


class StepLog(list):
    """The numbers of the executed steps. `callbacks[step]` is called once, during that step."""

    def __init__(self):
        self.callbacks = {}


@pytest.fixture
def steps(monkeypatch):
    log, step_by_batch_id, sample_batch, train_step = StepLog(), {}, CrossEncoderTask.sample_batch, loop.train_step

    def sample_and_record(task, step):
        batch = sample_batch(task, step)
        step_by_batch_id[id(batch)] = step
        return batch

    def train_and_record(task, batch, learning_rate):
        log.append(step_by_batch_id[id(batch)])
        log.callbacks.pop(log[-1], lambda: None)()
        return train_step(task, batch, learning_rate)

    monkeypatch.setattr(CrossEncoderTask, "sample_batch", sample_and_record)
    monkeypatch.setattr(loop, "train_step", train_and_record)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    yield log
    signal.signal(signal.SIGINT, previous_handler)


def interrupt_training(steps, step, output, recipe, **options):
    steps.callbacks[step] = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(GROUPS, output, recipe, **options)
    assert not output.exists()


def read_weights(model_directory):
    return (model_directory / "model.safetensors").read_bytes()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])  # They use different optimizers.
def test_resume_after_sigint_repeats_no_step_and_gives_identical_weights(tmp_path, recipe, steps, precision):
    recipe = recipe.replace(precision=precision)
    for step in 2, 6:
        interrupt_training(steps, step, tmp_path / "m", recipe, device="cpu")
    train(GROUPS, tmp_path / "m", recipe, device="cpu")
    assert steps == [1, 2, 3, 4, 5, 6]

    train(GROUPS, tmp_path / "uninterrupted", recipe, device="cpu")
    assert read_weights(tmp_path / "m") == read_weights(tmp_path / "uninterrupted")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "uninterrupted"]


def test_resume_restores_the_best_checkpoint_and_the_history(tmp_path, recipe, steps, monkeypatch):
    set_evaluation_steps(monkeypatch, 2, 6)
    monkeypatch.setattr("lcerank.reranking.finetuning.dev.Dev.compute_metric", lambda *_: float(steps[-1:] == [2]))
    options = {"dev": create_dev(), "work": tmp_path / "work", "device": "cpu"}
    interrupt_training(steps, 3, tmp_path / "m", recipe, **options)
    resumed = train(GROUPS, tmp_path / "m", recipe, **options)
    uninterrupted = train(GROUPS, tmp_path / "uninterrupted", recipe, **options)

    assert steps == 2 * [1, 2, 3, 4, 5, 6]
    assert resumed.best_step == 2
    assert replace(resumed, seconds=0) == replace(uninterrupted, seconds=0)
    assert read_weights(tmp_path / "m") == read_weights(tmp_path / "uninterrupted")


def test_previous_state_survives_a_full_disk(tmp_path, recipe, steps):
    recipe, limits = recipe.replace(save_every=2), resource.getrlimit(resource.RLIMIT_FSIZE)
    steps.callbacks[3] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(InputError, match=r"Cannot save the training state .* run the same command"):
            train(GROUPS, tmp_path / "m", recipe)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    train(GROUPS, tmp_path / "m", recipe.replace(save_every=100))
    assert steps == [1, 2, 3, 4, 3, 4, 5, 6]


def test_state_is_saved_on_a_timer_by_default(tmp_path, recipe, steps, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 11.0 * len(steps))
    steps.callbacks[5] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        train(GROUPS, tmp_path / "m", recipe)
    train(GROUPS, tmp_path / "m", recipe)
    assert steps == [1, 2, 3, 4, 5, 4, 5, 6]


@pytest.mark.parametrize("changed", ["setting", "groups", "model", "dev", "teacher"])
def test_state_is_ignored_when_inputs_or_settings_change(tmp_path, recipe, steps, capsys, changed):
    start = tmp_path / "start"
    start.symlink_to(recipe.model)
    recipe = recipe.replace(model=start, max_groups=8)
    interrupt_training(steps, 1, tmp_path / "m", recipe)
    if changed == "model":  # Under the same name.
        start.unlink()
        save_random_model(start, num_hidden_layers=2, initializer_range=0.03)
    groups = replace(GROUPS, queries=["other", *GROUPS.queries[1:]]) if changed == "groups" else GROUPS
    recipe = recipe.replace(**{"setting": {"warmup": 0.5}, "teacher": {"teacher": start}}.get(changed, {}))

    train(groups, tmp_path / "m", recipe, dev=create_dev() if changed == "dev" else None)

    assert steps == [1, 1, 2]
    assert "other inputs or settings" in capsys.readouterr().err


def test_train_raises_when_another_run_locks_the_output(tmp_path, recipe, steps):
    def start_second_run():
        with pytest.raises(InputError, match="Another run is writing"):
            train(GROUPS, tmp_path / "m", recipe.replace(seed=1))

    steps.callbacks[1] = start_second_run
    train(GROUPS, tmp_path / "m", recipe)
    assert steps == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("corruption", ["truncated", "altered", "newer"])
def test_resume_raises_on_a_corrupt_or_newer_state(tmp_path, recipe, steps, corruption):
    interrupt_training(steps, 1, tmp_path / "m", recipe)
    (state,) = tmp_path.rglob("state.safetensors")
    content, manifest = state.read_bytes(), state.with_name("lcerank.json")
    if corruption == "newer":
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    else:
        state.write_bytes(content[:-4] + (b"oops" if corruption == "altered" else b""))
    with pytest.raises(InputError, match=f"Cannot resume from {state.parent}; delete that directory"):
        train(GROUPS, tmp_path / "m", recipe)


@dataclass(frozen=True, kw_only=True)
class ExtendedRecipe(Recipe):
    temperature: float = declare_setting(1.0, POSITIVE, "a setting that release 0.1.0 lacked")


def test_job_key_includes_a_newer_setting_only_when_it_is_not_the_default():
    assert ExtendedRecipe(temperature=2.0).to_job_key() == ExtendedRecipe().to_job_key() | {"temperature": 2.0}
    assert ExtendedRecipe().to_job_key() == Recipe().to_job_key()


@pytest.mark.parametrize(("version", "recipe_type"), [("0.1.0", Recipe), ("99.0.0", ExtendedRecipe)])
def test_state_of_release_0_1_0_resumes_to_the_same_model(tmp_path, monkeypatch, steps, version, recipe_type):
    shutil.copytree(Path(__file__).parents[1] / "stored/1/training", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name, module in list(sys.modules.items()):
        if name.startswith("lcerank") and "__version__" in vars(module):
            monkeypatch.setattr(module, "__version__", version)
    expected, groups = json.loads(Path("results.json").read_text()), lcerank.Groups.read("groups")
    dev = lcerank.Dev(lcerank.Run.read("dev.trec"), groups.corpus, expected["dev_queries"], expected["dev_qrels"])

    record = train(groups, "model", recipe_type(model="start", **expected["recipe"]), dev=dev, device="cpu", threads=1)

    assert steps == list(range(expected["interrupted_step"] + 1, expected["steps"] + 1))
    assert record.best_step == expected["best_step"]
    assert record.history == [pytest.approx(point, abs=1e-5) for point in expected["history"]]
    scores = lcerank.Reranker.load("model", precision="fp32").score(map(tuple, expected["pairs"]))
    assert scores == pytest.approx(expected["scores"], abs=1e-5)


@pytest.mark.parametrize("kill_count", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_resume_after_sigkill_gives_identical_weights(tmp_path, monkeypatch, steps, kill_count):
    monkeypatch.chdir(tmp_path)
    GROUPS.save("groups")
    step_count, rng = 10 * kill_count + 10, random.Random(kill_count)
    command = (
        f"train groups --model {TINY} --max-groups {4 * step_count} --max-length 24 --device cpu --threads 2".split()
    )

    def list_saved_steps():
        return {path.name for path in tmp_path.glob("m.unfinished/*/*/[0-9]*")}

    for _ in range(kill_count):
        previous_steps = list_saved_steps()
        with subprocess.Popen([sys.executable, "-m", "lcerank", *command, "-o", "m", "--save-every", "1"]) as process:
            while list_saved_steps() <= previous_steps and process.poll() is None:
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.4))  # Ends during a step or, equally often, during a save.
            process.kill()
        assert process.returncode == -signal.SIGKILL

    assert main([*command, "-o", "m"]) == 0
    assert kill_count < steps[0] <= step_count
    assert main([*command, "-o", "uninterrupted"]) == 0
    assert read_weights(tmp_path / "m") == read_weights(tmp_path / "uninterrupted")
