import io
import os
import shlex
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest
from workflows.toy_collection import write_toy_collection

from lcerank.cli import main


@pytest.fixture(scope="session")
def run_cli():
    """Run a command line in this process, which avoids importing torch for each test."""

    def run_command(line, expected_status=0):
        stdout, stderr = io.StringIO(), io.StringIO()
        with redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                exit_code = main(shlex.split(line))
            except SystemExit as error:
                exit_code = error.code
        assert exit_code == expected_status, stderr.getvalue()
        return subprocess.CompletedProcess(line, exit_code, stdout.getvalue(), stderr.getvalue())

    return run_command


@pytest.fixture
def spawn_cli():
    """Start a command line in a subprocess."""
    processes = []

    def start_process(line, python_options=(), **environment):
        command = [sys.executable, *python_options, "-m", "lcerank", *shlex.split(line)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        # A background job ignores SIGINT, and its child processes would inherit that handler.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        processes.append(subprocess.Popen(command, env=os.environ | environment, encoding="utf-8", **pipes))
        signal.signal(signal.SIGINT, previous_handler)
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """A current directory that contains the toy collection as `data`."""
    write_toy_collection(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def indexed_directory(working_directory, run_cli):
    """`working_directory`, with an `index` and the BM25 run `bm25.trec`."""
    run_cli("index data -o index")
    run_cli("search index data/queries.jsonl -o bm25.trec")
    return working_directory
