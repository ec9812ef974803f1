"""The CLI commands under torchrun, compared with a single process."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from distributed.launching import assert_same_weights, create_uneven_groups, find_free_port
from embedders import save_embedder
from models import save_random_model
from workflows.toy_collection import RERANKER, write_toy_collection

from lcerank import Run
from lcerank.cli import main

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TRAIN = "train groups --model start --max-length 48 --groups-per-step 3 --threads 1 --precision fp32 --dropout on"
# Two network namespaces joined by a veth pair, inside a user namespace that has no access to the real network.
TWO_MACHINES = """
ip link set lo up
unshare --net sh -ec '
    ip link add second type veth peer name first netns '$$'
    ip link set lo up; ip address add 192.0.2.2/24 dev second; ip link set second up
    cd second; GLOO_SOCKET_IFNAME=second LCERANK_CACHE=cache $TORCHRUN --node-rank 1 $COMMAND' &
until ip link show first >/dev/null 2>&1; do kill -0 $!; sleep 0.1; done
ip address add 192.0.2.1/24 dev first; ip link set first up
GLOO_SOCKET_IFNAME=first LCERANK_CACHE=cache $TORCHRUN --node-rank 0 $COMMAND
wait $!
"""


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path / "cache"))
    save_random_model(tmp_path / "start")
    create_uneven_groups().save("groups")
    write_toy_collection(tmp_path / "data")
    return tmp_path


def start_torchrun(command, process_count=2):
    options = f"--master-addr 127.0.0.1 --master-port {find_free_port()} --nproc-per-node {process_count} -m lcerank --"
    environment = os.environ | {"LCERANK_CACHE": "their-cache"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*TORCHRUN, *options.split(), *command.split()], env=environment, text=True, **pipes)


def run_torchrun(command, process_count=2, exit_code=0):
    process = start_torchrun(command, process_count)
    stdout, stderr = process.communicate()
    assert process.returncode == exit_code, stderr
    return stdout, stderr


def run_single_process(command):
    assert main(command.split()) == 0


def assert_same_run(actual, expected, atol=1e-4):
    actual, expected = Run.read(actual), Run.read(expected)
    assert actual.query_ids == expected.query_ids
    np.testing.assert_allclose(actual.scores, expected.scores, atol=atol)
    expected_scores = expected.to_dict()
    for query, scores in actual.to_dict().items():
        assert scores == pytest.approx(
            {doc: expected_scores[query].get(doc, score) for doc, score in scores.items()}, abs=atol
        )


@pytest.mark.parametrize(
    ("device", "process_count"),
    [
        ("cpu", 2),
        pytest.param("cpu", 3, marks=pytest.mark.slow),  # More processes than the last step has pairs.
        pytest.param("cuda", torch.cuda.device_count(), marks=[pytest.mark.cuda, pytest.mark.slow]),
    ],
)
def test_train_under_torchrun_matches_single_process_weights(work_directory, device, process_count):
    if process_count < 2:
        pytest.skip("there is only one CUDA device")
    command = f"{TRAIN} --max-groups 10 --group-size 2 --device {device}"
    _, stderr = run_torchrun(f"{command} -o several", process_count)
    run_single_process(f"{command} -o one")
    assert stderr.count("Trained on 10 groups") == 1
    assert_same_weights(work_directory / "several", work_directory / "one", work_directory / "start")


@pytest.mark.slow
def test_train_across_network_namespaces_matches_single_process_weights(work_directory):
    unshare_command = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("ip") or not shutil.which("unshare") or subprocess.call([*unshare_command, "true"]):
        pytest.skip("this system lets no user make a network namespace")
    for name in "groups", "start":
        shutil.copytree(name, f"second/{name}")
    command = f"{TRAIN} --max-groups 10 --device cpu --teacher start"
    launcher = " ".join(TORCHRUN) + " --nnodes 2 --nproc-per-node 1 --master-addr 192.0.2.1"
    environment = os.environ | {"TORCHRUN": launcher, "COMMAND": f"-m lcerank {command} -o two"}
    subprocess.run([*unshare_command, "sh", "-ec", TWO_MACHINES], env=environment, check=True, timeout=900)

    run_single_process(f"{command} -o one")
    assert_same_weights(work_directory / "two", work_directory / "one", work_directory / "start")
    assert sorted(path.name for path in (work_directory / "second").iterdir()) == ["cache", "groups", "start"]


@pytest.mark.slow
@pytest.mark.parametrize("signal_target", ["launcher", "worker"])
def test_train_resumes_to_identical_weights_after_a_signal(work_directory, signal_target):
    command = f"{TRAIN} --max-groups 180 --save-every 10 --device cpu"
    process = start_torchrun(f"{command} -o m")
    while not list(work_directory.glob("m.unfinished/*/*/[0-9]*")) and process.poll() is None:
        time.sleep(0.01)
    if signal_target == "launcher":
        process.send_signal(signal.SIGTERM)
    else:
        psutil.Process(process.pid).children()[-1].kill()
    process.communicate()
    assert process.returncode != 0
    assert not (work_directory / "m").exists()

    assert "Resuming from step" in run_torchrun(f"{command} -o m")[1]
    run_torchrun(f"{command} -o uninterrupted")
    assert (work_directory / "m/model.safetensors").read_bytes() == (
        work_directory / "uninterrupted/model.safetensors"
    ).read_bytes()


@pytest.mark.slow
def test_main_process_error_is_reported_by_all_processes(work_directory):
    _, stderr = run_torchrun(f"{TRAIN} --device cpu -o data", exit_code=1)
    assert stderr.count("data contains files that lcerank did not write") == 2


@pytest.mark.slow
def test_rerank_prints_the_single_process_run_once(work_directory):
    run_single_process("index data -o index")
    run_single_process("search index data/queries.jsonl -k 5 -o bm25.trec")
    command = "rerank start --run bm25.trec --corpus data --queries data/queries.jsonl --precision fp32 --device cpu"
    (work_directory / "two.trec").write_text(run_torchrun(command)[0])
    run_single_process(f"{command} -o one.trec")
    assert_same_run("two.trec", "one.trec")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "atol"),
    [
        ("dense --dense-model embedder --dense-precision fp32", 1e-4),
        ("hdct --weighter start --qrels data/qrels/train.tsv", 0.05),  # Weights are rounded to whole numbers.
    ],
)
def test_neural_search_matches_the_single_process_run(work_directory, options, atol):
    save_embedder(work_directory / "embedder")
    run_torchrun("index data -o index")
    command = f"search index data/queries.jsonl -k 5 --device cpu --retriever {options}"
    run_torchrun(f"{command} -o two.trec")
    run_single_process(f"{command} -o one.trec")
    assert_same_run("two.trec", "one.trec", atol)


@pytest.mark.slow
def test_fit_matches_the_single_process_run_and_writes_one_output(work_directory):
    command = f"fit data --model {RERANKER} --max-groups 40 --depth 10 --precision fp32 --device cpu"
    initial_paths = set(work_directory.iterdir())
    run_torchrun(f"{command} -o two")
    assert {path.name for path in set(work_directory.iterdir()) - initial_paths} == {"two", "their-cache"}
    run_single_process(f"{command} -o one")
    assert_same_run("two/runs/tuned.trec", "one/runs/tuned.trec", atol=1e-2)
