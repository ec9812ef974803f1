import signal
import subprocess
import sys

import numpy as np
import pytest
from models import load_passages, save_random_model

from lcerank import Corpus, Index
from lcerank.config.runtime import RuntimeConfig
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.retrieval.hdct.passages import PassageReader
from lcerank.retrieval.hdct.targets import get_titles_by_row
from lcerank.retrieval.hdct.task import TermWeightTask
from lcerank.training import loop

STEP_COUNT = 6  # Three epochs over 30 one-passage documents, in batches of 16.
# Saves the state after each of the steps 1 to 3, and is killed after step 4.
KILLED_PROGRAM = """
import os, signal, sys
from lcerank import Index
from lcerank.training.state import TrainingStateStore

TrainingStateStore.is_save_due = lambda _, step: step < 4 or os.kill(os.getpid(), signal.SIGKILL)
Index.load(sys.argv[1]).retriever("hdct", weighter=sys.argv[2], device="cpu", threads=1)
"""


@pytest.fixture(scope="module")
def index():
    documents = {
        str(row): {"title": title, "text": text[:80]} for row, (title, text) in enumerate(load_passages()[:30])
    }
    return Index.build(Corpus.from_documents(documents))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def test_sample_batch_depends_only_on_seed_and_step(index, model):
    def sample_batches(seed, steps):
        checkpoint = load_checkpoint(model, per_token_output=True)
        reader, titles = PassageReader(index, checkpoint, include_titles=False), get_titles_by_row(index.corpus)
        task = TermWeightTask(checkpoint, index, reader, titles, seed, RuntimeConfig(device="cpu", threads=1))
        batches = map(task.sample_batch, steps)
        return np.array([[(example.passage.row, example.dropout_seed) for (example,) in batch] for batch in batches])

    in_order = sample_batches(0, range(1, STEP_COUNT + 1))

    np.testing.assert_array_equal(sample_batches(0, [5, 2, 2, 6, 1]), in_order[[4, 1, 1, 5, 0]])
    assert sorted(in_order[..., 0].ravel()[:30]) == list(range(30))
    assert not np.array_equal(sample_batches(1, [1])[0], in_order[0])


def test_hdct_resumes_after_sigkill_to_identical_weights(index, model, tmp_path, monkeypatch):
    executed_steps, train_step = [], loop.train_step

    def train_weighter(cache_name):
        monkeypatch.setenv("LCERANK_CACHE", str(tmp_path / cache_name))
        executed_steps.clear()
        index.retriever("hdct", weighter=model, device="cpu", threads=1)
        (weights_path,) = (tmp_path / cache_name).rglob("weighter.safetensors")
        return weights_path.read_bytes()

    monkeypatch.setattr(loop, "train_step", lambda *args: executed_steps.append(None) or train_step(*args))
    expected_weights = train_weighter("uninterrupted")
    assert len(executed_steps) == STEP_COUNT
    index.save(tmp_path / "index")
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path / "interrupted"))
    assert subprocess.call([sys.executable, "-c", KILLED_PROGRAM, tmp_path / "index", model]) == -signal.SIGKILL

    assert train_weighter("interrupted") == expected_weights
    assert len(executed_steps) == STEP_COUNT - 3
    assert not list(tmp_path.rglob("*.unfinished"))
