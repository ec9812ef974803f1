import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from embedders import save_embedder
from workflows.toy_collection import CORPUS, QUERIES, SPLITS

from lcerank import Run, open_index
from lcerank.cli import main
from lcerank.config.settings import Config, declare_setting, require_integer
from lcerank.data import Dataset
from lcerank.nn.embedder import Embedder
from lcerank.retrieval import registry
from lcerank.retrieval.registry import RetrieverConfig
from lcerank.retrieval.spec import RetrieverSpec
from lcerank.retrieval.tags import compute_retriever_tag
from lcerank.workflows.first_stage import FirstStage


@dataclass(frozen=True, kw_only=True)
class FixedRowConfig(Config):
    fixed_row: int = declare_setting(0, require_integer(0), "the row to return")


class FixedRowRetriever:
    def __init__(self, index, config, context):
        self.index, self.settings = index, config.to_dict()
        self.tag = compute_retriever_tag("fixed", self.settings, index.language)
        self.fingerprint = index.fingerprint + self.tag

    def search(self, queries, k=100):
        rows = np.full(len(queries), self.settings["fixed_row"])
        return Run(list(queries), np.arange(len(queries) + 1), rows, np.ones(len(queries)), self.index.doc_ids)


@pytest.fixture(scope="module")
def dataset():
    train, dev, test = SPLITS.values()
    return Dataset.read(corpus=CORPUS, queries=QUERIES, qrels=train, dev_qrels=dev, test_qrels=test)


def test_registered_spec_gets_keywords_flags_validation_and_saving(dataset, tmp_path, monkeypatch, capsys):
    spec = RetrieverSpec("fixed", FixedRowConfig, FixedRowRetriever)
    monkeypatch.setattr(registry, "RETRIEVER_SPECS", [*registry.RETRIEVER_SPECS, spec])
    (tmp_path / "queries.jsonl").write_text('{"_id": "q", "text": "anything"}\n')
    command, document_ids = ["search", str(tmp_path / "index"), str(tmp_path / "queries.jsonl")], list(CORPUS)

    stage = FirstStage(dataset, "fixed", config=RetrieverConfig.pop_from({"fixed_row": 2}))
    stage.save(tmp_path / "index")

    assert (stage.name, stage.display_name, stage.learns_from_labels) == ("fixed", "fixed (fixed_row=2)", False)
    assert main(command) == 0
    assert capsys.readouterr().out.split()[2] == document_ids[2]
    assert main([*command, "--fixed-row", "3"]) == 0
    assert capsys.readouterr().out.split()[2] == document_ids[3]
    assert main([*command, "--fixed-row=-1"]) == 1
    assert "`fixed_row` must be an integer, 0 or more; got -1" in capsys.readouterr().err


def test_help_lists_every_setting_without_importing_numeric_libraries():
    program = (
        "import atexit, sys; from lcerank.cli import main;"
        "atexit.register(lambda: print(sorted({'numpy', 'numba', 'torch', 'pyarrow'} & sys.modules.keys())));"
        "main(['fit', '--help'])"
    )

    output = subprocess.check_output([sys.executable, "-c", program], text=True)

    assert output.splitlines()[-1] == "[]"
    for setting in registry.get_retrievers_by_setting():
        assert f"--{setting.replace('_', '-')}" in output


def test_custom_retriever_named_like_builtin_does_not_learn_from_labels(dataset):
    def hybrid(query):
        return {}

    stage = FirstStage(dataset, hybrid)

    assert (stage.name, stage.is_builtin, stage.learns_from_labels) == ("hybrid", False, False)


@pytest.mark.parametrize(("precision", "expected_count"), [("fp32", range(1)), ("int8", range(1, 9))])
def test_open_index_reuses_saved_vectors_in_any_precision(dataset, tmp_path, monkeypatch, precision, expected_count):
    config = RetrieverConfig({"dense_model": save_embedder(tmp_path / "model"), "dense_precision": "fp32"})
    FirstStage(dataset, "dense", config=config).save(tmp_path / "index")
    encoded_texts, encode = [], Embedder.encode
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Embedder, "encode", lambda *args: encoded_texts.extend(args[1]) or encode(*args))

    open_index((tmp_path / "index").rename(tmp_path / "moved"), dense_precision=precision)

    assert len(encoded_texts) in expected_count
