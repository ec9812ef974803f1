"""Search engines on loopback: a real OpenSearch, and a mock for the failures that it cannot produce on demand."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from mock_server import MockServer

_SETTINGS = {
    "discovery.type": "single-node",
    "network.host": "127.0.0.1",
    "http.port": 0,
    "transport.port": 0,
    "node.portsfile": "true",
    "cluster.routing.allocation.disk.threshold_enabled": "false",
}
_JVM = "-Xms512m -Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -javaagent:agent/opensearch-agent.jar"


@contextmanager
def run_opensearch():
    """Yield the URL of a new node. Requires `opensearch` on the PATH, and JAVA_HOME unless it bundles Java."""
    program = shutil.which("opensearch")
    assert program, "opensearch is not on the PATH: see docs/engines.md"
    home = Path(program).resolve().parents[1]
    (home / "plugins").mkdir(exist_ok=True)  # Required, but absent from conda-forge's package.
    user = "nobody" if os.geteuid() == 0 else None  # OpenSearch refuses to run as root.
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        config = shutil.copytree(home / "config", directory / "config")
        (config / "jvm.options").write_text("\n".join([*_JVM.split(), f"-Djava.io.tmpdir={directory}"]))
        settings = _SETTINGS | {"path.data": directory / "data", "path.logs": directory / "logs"}
        (config / "opensearch.yml").write_text("".join(f"{key}: {value}\n" for key, value in settings.items()))
        if user:
            for path in directory, config:
                shutil.chown(path, user)
        environment = os.environ | {"OPENSEARCH_PATH_CONF": str(config), "OPENSEARCH_TMPDIR": name}
        with (directory / "output").open("w") as log:
            node = subprocess.Popen([program], env=environment, user=user, cwd=directory, stdout=log, stderr=log)
        try:
            ports, deadline = directory / "logs" / "http.ports", time.monotonic() + 600
            while not ports.exists():
                assert node.poll() is None and time.monotonic() < deadline, (directory / "output").read_text()
                time.sleep(0.2)
            yield f"http://{ports.read_text().split()[0]}"
        finally:
            node.kill()
            node.wait()


def build_response(*hits, **overrides):
    """Return one search's response, from (id, score) pairs."""
    hit_list = {"hits": [{"_index": "docs", "_id": key, "_score": score} for key, score in hits]}
    shards = {"total": 2, "successful": 2, "skipped": 0, "failed": 0}
    return {"timed_out": False, "_shards": shards, "hits": hit_list, "status": 200} | overrides


class MockEngine(MockServer):
    """Responds to a batch with the next (status, body, headers) in `replies` or, once that is empty, with `search`."""

    def __init__(self, search=lambda body: build_response(("d1", 2.0), ("d2", 1.0))):
        super().__init__(_Handler)
        self.search, self.replies, self.requests, self.batches = search, [], [], []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        engine = self.server
        lines = self.rfile.read(int(self.headers["Content-Length"])).splitlines()
        bodies = [json.loads(line) for line in lines[1::2]]
        engine.requests.append(self)
        engine.batches.append(bodies)
        reply = engine.replies.pop(0) if engine.replies else (200, {"responses": list(map(engine.search, bodies))}, {})
        if reply is None:  # A dropped connection.
            return
        status, body, headers = reply
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass
