from pathlib import Path

import safetensors.torch
from workflows.toy_collection import RERANKER, fit_toy_collection

from lcerank.nn.hub import resolve_model_directory


def test_fit_reads_starting_weights_once(tmp_path, monkeypatch):
    directory, load_file, read_directories = resolve_model_directory(RERANKER), safetensors.torch.load_file, []

    def record_read(path):
        read_directories.append(Path(path).parent)
        return load_file(path)

    monkeypatch.setattr(safetensors.torch, "load_file", record_read)
    fit_toy_collection(tmp_path / "out", shortcuts=True)

    assert read_directories.count(directory) == 1
