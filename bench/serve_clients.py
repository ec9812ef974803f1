"""Server processes on loopback, and load generation for them."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import IO, NamedTuple

import numpy as np
import psutil

HOST = "127.0.0.1"


class Response(NamedTuple):
    status: int
    seconds: float
    retry_after: str | None
    body: bytes

    def parse_scores(self) -> np.ndarray:
        """Return the relevance scores in document order."""
        results = sorted(json.loads(self.body)["results"], key=lambda result: result["index"])
        return np.array([result["relevance_score"] for result in results])


class ServerClient:
    """A client for one server process. It shares the server's cores, so JSON is encoded and parsed outside timing."""

    def __init__(self, port: int, process: subprocess.Popen, log: IO[str]) -> None:
        self._port = port
        self._process = process
        self._log = log

    def send_request(self, body: bytes | None, path: str = "/rerank") -> Response:
        start_time = time.perf_counter()
        with closing(http.client.HTTPConnection(HOST, self._port)) as connection:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            content = response.read()
        return Response(response.status, time.perf_counter() - start_time, response.getheader("Retry-After"), content)

    def send_closed_loop(self, bodies: Sequence[bytes], client_count: int) -> list[Response]:
        """Generate closed-loop load: each client sends its next request when it receives a response."""
        with ThreadPoolExecutor(client_count) as pool:
            return list(pool.map(self.send_request, bodies))

    def send_open_loop(self, bodies: Sequence[bytes], requests_per_second: float) -> list[Response]:
        """Generate open-loop load at `requests_per_second`, regardless of the server's latency."""
        start_time, futures = time.perf_counter(), []
        with ThreadPoolExecutor(len(bodies)) as pool:
            for index, body in enumerate(bodies):
                time.sleep(max(start_time + index / requests_per_second - time.perf_counter(), 0))
                futures.append(pool.submit(self.send_request, body))
        return [future.result() for future in futures]

    def get_resident_megabytes(self) -> float:
        return psutil.Process(self._process.pid).memory_info().rss / 1e6

    def get_cpu_seconds(self) -> float:
        return sum(psutil.Process(self._process.pid).cpu_times()[:2])

    def wait_until_ready(self, path: str) -> None:
        while self._process.poll() is None:
            with suppress(ConnectionError):
                if self.send_request(None, path).status == 200:
                    return
            time.sleep(0.2)
        self._log.seek(0)
        raise SystemExit(
            f"The server exited with status {self._process.returncode} before it was ready:\n{self._log.read()}"
        )


@contextmanager
def start_server(command: Sequence[object]) -> Iterator[ServerClient]:
    """Start the server `command` on a free port, and yield a client for it."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", HOST, "--port", str(port)]
    environment = os.environ | {"DO_NOT_TRACK": "1", "LCERANK_API_KEY": ""}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(arguments, env=environment, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        try:
            yield ServerClient(port, process, log)
        finally:
            process.kill()
