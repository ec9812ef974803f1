import subprocess
import sys
from importlib.util import find_spec

import pytest

PROGRAM = """
import atexit, sys
from lcerank import cli

def main():
    import triton  # A nanobind extension, which transformers imports to generate text.
    atexit.register(print, "handler ran")
    return 3

cli.main = main
sys.exit(cli.run_program())
"""


@pytest.mark.skipif(not find_spec("triton"), reason="triton is not installed")
def test_program_runs_exit_handlers_and_prints_no_nanobind_leaks():
    process = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)

    assert (process.returncode, process.stdout, process.stderr) == (3, "handler ran\n", "")
