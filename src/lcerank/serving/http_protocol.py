"""uvicorn's HTTP/1.1 protocol, with a limit on the number of chunks in a request body.

h11 parses each chunk in Python on the event loop, and uvicorn merges the chunks before the application sees them.
"""

from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

_CHUNK_ALLOWANCE = 12_000  # Chunks allowed regardless of body size: enough for one per document.
_BYTES_PER_CHUNK = 256  # Each further chunk requires this many bytes of body.


class _ChunkLimitedConnection(h11.Connection):
    remaining_chunks: float = _CHUNK_ALLOWANCE

    def next_event(self) -> Any:
        event = super().next_event()
        if isinstance(event, h11.Request):
            self.remaining_chunks = _CHUNK_ALLOWANCE
        elif isinstance(event, h11.Data):
            self.remaining_chunks += len(event.data) / _BYTES_PER_CHUNK - event.chunk_start
            # The allowance is capped, so that small chunks after a large one cannot block the event loop for long.
            self.remaining_chunks = min(self.remaining_chunks, _CHUNK_ALLOWANCE)
            if self.remaining_chunks < 0:
                raise h11.RemoteProtocolError("Too many chunks")
        return event


class ChunkLimitedProtocol(H11Protocol):
    conn: _ChunkLimitedConnection

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.conn = _ChunkLimitedConnection(h11.SERVER)

    def send_400_response(self, msg: str) -> None:
        if self.conn.our_state not in (h11.IDLE, h11.SEND_RESPONSE):  # A response, such as 413, was already sent.
            self.transport.close()
        elif self.conn.remaining_chunks < 0:
            super().send_400_response(
                f"The body has too many small chunks. Send {_BYTES_PER_CHUNK} bytes or more each."
            )
        else:
            super().send_400_response(msg)
