"""Compares one run of `scenarios.py` by two processes with a run in this process."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import torch
from distributed import scenarios
from distributed.launching import assert_same_weights, create_uneven_groups, find_free_port
from models import save_random_model
from safetensors.torch import load_file

from lcerank import Recipe


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    work_directory = tmp_path_factory.mktemp("together")
    groups, model = create_uneven_groups(), save_random_model(work_directory / "start")
    groups.save(work_directory / "groups")
    # The last step has one group.
    settings = f"model = '{model}'", "max_groups = 10", "groups_per_step = 3", "max_length = 48", "dropout = 'on'"
    (work_directory / "recipe.toml").write_text("\n".join(settings))
    shared_variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    shared_variables |= {"LCERANK_CACHE": str(work_directory / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in "01":
            (work_directory / rank).mkdir()
            command = [sys.executable, scenarios.__file__, work_directory / "groups", work_directory / "recipe.toml"]
            log_file = stack.enter_context((work_directory / f"{rank}.log").open("w"))
            environment = os.environ | shared_variables | {"RANK": rank}
            processes.append(subprocess.Popen(command, cwd=work_directory / rank, env=environment, stderr=log_file))
            stack.callback(processes[-1].kill)
        (work_directory / "single").mkdir()
        with contextlib.chdir(work_directory / "single"):
            scenarios.run_scenarios(groups, Recipe.read(work_directory / "recipe.toml"))
        assert [process.wait(600) for process in processes] == [1, 1]
    assert (work_directory / "1/results.json").exists(), (work_directory / "1.log").read_text()
    return work_directory


def read_result(work_directory, name):
    first, second = (json.loads((work_directory / rank / "results.json").read_text())[name] for rank in "01")
    assert first == second
    return first


@pytest.mark.parametrize("model", ["lce", "pointwise"])  # The second has a teacher and windows too.
def test_train_matches_single_process_weights_with_uneven_groups(work_directory, model):
    assert_same_weights(work_directory / "0" / model, work_directory / "single" / model, work_directory / "start")


def test_gradient_caching_across_processes_preserves_the_gradient_with_dropout(work_directory):
    first, second, expected = (
        load_file(work_directory / name / "gradient.safetensors") for name in ("0", "1", "single")
    )
    torch.testing.assert_close({name: first[name] + second[name] for name in expected}, expected, atol=1e-5, rtol=1e-4)
    assert min(part["classifier.weight"].abs().max() for part in (first, second)) > 1e-3


def test_only_the_main_process_writes_and_prints(work_directory):
    assert sorted(path.name for path in (work_directory / "1").iterdir()) == ["gradient.safetensors", "results.json"]
    assert ["Training on" in (work_directory / f"{rank}.log").read_text() for rank in "01"] == [True, False]


def test_sharded_concatenates_by_rank_even_with_an_empty_shard(work_directory):
    assert read_result(work_directory, "sharded") == [[[0, 0], [1, 0], [2, 1], [3, 1], [4, 1]], [[0, 1]]]


def test_once_runs_only_in_the_main_process(work_directory):
    assert read_result(work_directory, "once") == ["0", 1]


def test_cache_entry_is_created_by_one_process_unless_collective(work_directory):
    assert read_result(work_directory, "cache") == [[[0, 0], [1, 0]], [[0, 0], [1, 1]]]


def test_resume_directory_is_mirrored_from_the_main_process(work_directory):
    assert read_result(work_directory, "resume") == "half"


def test_sharded_raises_when_counts_differ(work_directory):
    assert "Processes 0 and 1 are not doing the same work" in read_result(work_directory, "mismatch")


def test_together_propagates_a_failure_to_the_other_process(work_directory):
    assert (work_directory / "0.log").read_text().endswith("Process 1 stopped: Simulated failure.\n")
