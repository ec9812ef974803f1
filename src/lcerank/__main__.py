import sys

from lcerank.cli import run_program

sys.exit(run_program())
