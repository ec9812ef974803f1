"""The base class of the tests' HTTP mocks."""

import threading
from http.server import HTTPServer


class MockServer(HTTPServer):
    """A context manager that serves `handler_class` on a free loopback port, from a background thread."""

    def __init__(self, handler_class, path=""):
        super().__init__(("127.0.0.1", 0), handler_class)
        self.url = f"http://127.0.0.1:{self.server_port}{path}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
