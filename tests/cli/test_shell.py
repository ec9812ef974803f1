"""Process-level behavior of the command line: imports, pipes, encodings, signals and exit statuses."""

import json
import re
import signal

import pytest
from workflows.toy_collection import RERANKER

import lcerank


def list_imported_packages(spawn_cli, line):
    process = spawn_cli(line, ["-X", "importtime"])
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    return {name.split(".")[0] for name in re.findall(r"import time:.*\| +(\S+)", stderr)}


def test_help_imports_no_slow_dependencies(spawn_cli):
    modules = list_imported_packages(spawn_cli, "--help")

    assert "lcerank" in modules
    assert not modules & {"torch", "numpy", "pyarrow", "numba", "rich", "huggingface_hub"}


@pytest.mark.parametrize(
    "line",
    [
        "index data -o again",
        "search index data/queries.jsonl",
        "mine --run bm25.trec --qrels data/qrels/train.tsv --corpus data --queries data/queries.jsonl -o groups",
        "fuse bm25.trec bm25.trec",
        "eval data/qrels/test.tsv bm25.trec",
    ],
)
def test_commands_without_model_do_not_import_torch(indexed_directory, spawn_cli, line):
    modules = list_imported_packages(spawn_cli, line)

    assert "pyarrow" in modules
    assert "torch" not in modules


def test_version_flag_prints_package_version(run_cli):
    assert run_cli("--version").stdout == f"lcerank {lcerank.__version__}\n"


def test_closed_stdout_exits_141_without_message(indexed_directory, spawn_cli):
    process = spawn_cli("search index data/queries.jsonl")
    process.stdout.close()

    assert process.stderr.read() == ""
    assert process.wait() == 141


def test_stdout_is_utf8_regardless_of_io_encoding(working_directory, run_cli, spawn_cli):
    (working_directory / "corpus.jsonl").write_text(json.dumps({"_id": "文書", "text": "otter"}))
    run_cli("index corpus.jsonl -o index")

    stdout, _ = spawn_cli("search index data/queries.jsonl", PYTHONIOENCODING="latin-1").communicate()

    assert stdout.split()[2] == "文書"


def test_sigint_prints_one_line_and_leaves_no_files(working_directory, spawn_cli):
    process = spawn_cli(f"fit data -o out --model {RERANKER} --max-groups 20000")
    assert any("This will take" in line for line in process.stderr)

    process.send_signal(signal.SIGINT)
    remaining_stderr = process.stderr.read()

    assert process.wait() == 130
    assert remaining_stderr.endswith("lcerank: interrupted.\n")
    assert "Traceback" not in remaining_stderr
    assert [path.name for path in working_directory.iterdir()] == ["data"]


def test_os_error_prints_one_line_and_rerun_succeeds(working_directory, run_cli, monkeypatch):
    def raise_disk_full(path, *_):
        raise OSError(28, "No space left on device", str(path))

    with monkeypatch.context() as patch:
        patch.setattr("numpy.save", raise_disk_full)
        message = run_cli("index data -o index", 1).stderr

    assert re.fullmatch(r"lcerank: error: .*: No space left on device\. Free some disk space.*\n", message)
    assert {path.name for path in working_directory.iterdir()} == {"data", "index.unfinished"}
    run_cli("index data -o index")
    assert {path.name for path in working_directory.iterdir()} == {"data", "index"}
