"""The `lcerank` command-line interface."""

import atexit
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from lcerank import distributed
from lcerank.cli.parser import build_parser
from lcerank.errors import LcerankError
from lcerank.progress import log_message
from lcerank.text import escape_control_characters

_SIGINT_STATUS, _SIGPIPE_STATUS = 130, 141
# Under torchrun these commands use every process. Any other command runs on rank 0 only.
_DISTRIBUTED_COMMANDS = "demo", "fit", "rerank", "search", "study", "train"


def run_program() -> int:
    """Run `main`, and end the process after the `atexit` handlers, without finalising the interpreter.

    Finalisation spends half a second collecting torch's objects. Skipping only garbage collection would make
    extensions built with nanobind, such as Triton, report the objects as leaks.
    """
    status = None

    @atexit.register  # Registered before the command's own handlers, so it runs after them.
    def exit_process() -> None:
        if status is not None:
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(status)

    return (status := main())


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A `LcerankError` or `OSError` is printed as one line."""
    arguments = vars(build_parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # Ids round-trip unchanged.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log_message(f"lcerank: warning: {message}")
            _run_command(arguments.pop("command"), arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes standard output again at exit, which would raise a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_STATUS
    except LcerankError as error:
        return _report_error(str(error))
    except OSError as error:
        return _report_error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except KeyboardInterrupt:
        print("lcerank: interrupted.", file=sys.stderr)
        return _SIGINT_STATUS
    return 0


def _run_command(command: Callable[..., None], arguments: dict[str, Any]) -> None:
    if command.__module__.rpartition(".")[2] not in _DISTRIBUTED_COMMANDS:
        if not distributed.get_launcher_rank():
            command(**arguments)
        return
    with distributed.together():
        if distributed.is_main_process():
            command(**arguments)
            return
        if "output" in arguments:
            arguments["output"] = distributed.own(arguments["output"])
        with Path(os.devnull).open("w", encoding="utf-8") as null_stream, redirect_stdout(null_stream):
            command(**arguments)


def _report_error(message: str) -> int:
    message = escape_control_characters(" ".join(message.splitlines()))
    sys.stderr.write(f"lcerank: error: {message}\n")  # A single write, because processes share the stream.
    return 1
