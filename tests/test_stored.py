"""Artifacts of earlier releases still load with the same results. stored/make.py wrote them."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import lcerank
from lcerank.errors import LcerankError
from lcerank.storage.artifacts import check_output, read_manifest, update_manifest
from lcerank.training.state import TrainingStateStore
from lcerank.workflows.study.store import TrialRecord

RELEASES = [path.parent for path in sorted(Path(__file__).with_name("stored").glob("*/expected.json"))]
READERS = {
    "fit/index/corpus": lcerank.Corpus.read,
    "fit/index": lcerank.Index.load,
    "fit/model": lcerank.Reranker.load,
    "groups": lcerank.Groups.read,
    "states/3": lambda directory: TrainingStateStore(directory.parent, None).load(),
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


def test_stored_model_returns_recorded_scores(stored, expected):
    scores = lcerank.Reranker.load(stored / "fit/model", precision="fp32").score(map(tuple, expected["pairs"]))

    assert scores == pytest.approx(expected["scores"], abs=1e-5)


def test_stored_index_returns_recorded_results(stored, expected):
    results = lcerank.Index.load(stored / "fit/index").search({"otter-river": "which otter river"}, 3).to_dict()
    retriever, corpus = lcerank.open_index(stored / "fit/index")

    assert results["otter-river"] == pytest.approx(expected["results"]["otter-river"])
    assert corpus.get_texts(retriever.search({"q": "newt pond"}, 1).docs) == ["newt the newt lives by the pond"]


def test_stored_groups_runs_states_and_scores_load_unchanged(stored):
    groups = lcerank.Groups.read(stored / "groups")
    assert (groups.queries[0], groups.corpus.get_texts(groups.positives[0], ["id"])) == (
        "which otter river",
        ["otter river"],
    )

    qrels, run = (
        lcerank.read_qrels(stored / "fit/runs/qrels.txt"),
        lcerank.Run.read(stored / "fit/runs/first_stage.trec"),
    )
    assert qrels == {query: {query.replace("-", " "): 1} for query in run.query_ids}
    assert lcerank.evaluate(qrels, run, "MRR").mean == {"MRR": 1}

    metadata, tensors = TrainingStateStore(stored / "states", None).load()
    assert (metadata, tensors["model"]["bias"].tolist()) == ({"groups": 12}, [0.5])

    for kind in "fit", "study":
        assert read_manifest(stored / kind, kind, 1)
    check_output(stored / "fit", "fit", overwrite=True)
    records = [
        TrialRecord.from_json(read_manifest(directory, "scores", 1)["record"])
        for directory in (stored / "study/scores").iterdir()
    ]
    assert [bool(record.scored_runs) for record in records] == [True] * len(records) != []


@pytest.mark.parametrize("name", READERS)
def test_readers_name_altered_file_or_newer_version(stored, name):
    directory = stored / name
    for path in (path for path in directory.iterdir() if path.is_file() and path.suffix != ".md"):
        original = path.read_bytes()
        for corrupted in original[:-8], original[:-8] + bytes([original[-8] ^ 1]) + original[-7:]:
            path.write_bytes(corrupted)
            with pytest.raises(LcerankError, match=path.name):
                READERS[name](directory)
        path.write_bytes(original)

    update_manifest(directory, {"version": 99})
    with pytest.raises(LcerankError, match=rf"{directory.name} is in .* format 99"):
        READERS[name](directory)


def test_readers_never_unpickle_even_with_valid_checksum(stored, tmp_path):
    class ExecutablePickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for name, read in READERS.items():
        for path in (path for path in (stored / name).iterdir() if path.suffix in (".npy", ".arrow", ".safetensors")):
            original = path.read_bytes()
            np.save(path, np.array([ExecutablePickle()])) if path.suffix == ".npy" else path.write_bytes(
                pickle.dumps(ExecutablePickle())
            )
            update_manifest(stored / name, {})
            with pytest.raises((LcerankError, ValueError)):
                read(stored / name)
            path.write_bytes(original)
            update_manifest(stored / name, {})
    assert not (tmp_path / "ran").exists()
