"""Print the result of `fit`, with follow-up commands that can be pasted into the same shell."""

import itertools
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from lcerank.text import escape_control_characters

if TYPE_CHECKING:
    from lcerank.workflows.fit import Report


def print_report(report: Report) -> None:
    output_directory = report.model.parent
    print(escape_control_characters(str(report)))
    print(f"\nThe full report is {output_directory / 'report.html'}.")
    if not report.policy.advised:
        print(f"The best model is in {report.model}. It is marked as not recommended.")
        return
    print(f"The model is in {report.model}. To try it, to serve it, or to rerank a run with it:\n")
    print(" ", _format_command("ask", output_directory, "a question"))
    print(" ", _format_command("serve", output_directory))
    print(" ", _format_rerank_command(report))


def _format_rerank_command(report: Report) -> str:
    """Return the command that reranks the test candidates of `report`."""
    output_directory = report.model.parent
    runs_directory = output_directory / "runs"
    chunks_directory, queries_path = runs_directory / "chunks", runs_directory / "queries.jsonl"
    run_path = (chunks_directory if chunks_directory.exists() else runs_directory) / "first_stage.trec"
    inputs = "--run", run_path, "--corpus", output_directory / "index" / "corpus", "--queries", queries_path
    precision = () if report.recipe.precision == "auto" else ("--precision", report.recipe.precision)
    return _format_command("rerank", report.model, *inputs, *precision, "-o", _find_unused_run_path(output_directory))


def _format_command(*arguments: str | Path) -> str:
    """Return a quoted command line. The script is on PATH only if its environment is active."""
    program = ["lcerank"] if shutil.which("lcerank") == sys.argv[0] else [sys.executable, "-m", "lcerank"]
    argv = [*program, *map(str, arguments)]
    return subprocess.list2cmdline(argv) if os.name == "nt" else shlex.join(argv)


def _find_unused_run_path(output_directory: Path) -> Path:
    """Return a new path beside `output_directory`. An added file inside it would block a later --overwrite."""
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (output_directory.parent / f"{output_directory.name}-reranked{suffix}.trec" for suffix in suffixes)
    return next(path for path in paths if not path.exists())
