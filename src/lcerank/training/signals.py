"""Defers SIGINT and SIGTERM until the training state can be saved."""

import os
import signal
import threading
from typing import Any, Self

from lcerank import progress


class DeferredSignalHandler:
    """A context manager that records the first signal in `pending_signal`. A second signal takes effect immediately."""

    def __init__(self) -> None:
        self.pending_signal = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Only the main thread receives signals.
            for signal_number in signal.SIGINT, signal.SIGTERM:
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._record_signal)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._restore_handlers()
        if error_type is None:
            self.raise_pending_signal()

    def raise_pending_signal(self) -> None:
        """Deliver the recorded signal, if any, to its original handler."""
        signal_number, self.pending_signal = self.pending_signal, 0
        if signal_number:
            signal.raise_signal(signal_number)

    def _record_signal(self, signal_number: int, _: object) -> None:
        self.pending_signal = signal_number
        self._restore_handlers()
        if signal_number == signal.SIGINT and not progress.quiet:  # `print` is not reentrant.
            os.write(2, b"Stopping once this step is saved. Press Ctrl-C again to stop now.\n")

    def _restore_handlers(self) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())
