"""A mock of an OpenAI-compatible chat endpoint, on loopback."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from mock_server import MockServer


class MockChatEndpoint(MockServer, ThreadingHTTPServer):
    """Responds with the first eight words of the prompt, after a reasoning trace.

    `get_status(prompt)` gives the status once `statuses` is empty. A status of None drops the connection.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(_Handler, "/v1")
        self.requests, self.statuses, self.get_status = [], [], lambda prompt: 200


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        endpoint, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][-1]["content"]
        endpoint.requests.append(
            SimpleNamespace(path=self.path, headers=self.headers, model=body["model"], prompt=prompt)
        )
        try:
            status = endpoint.statuses.pop()
        except IndexError:
            status = endpoint.get_status(prompt)
        if status is None:
            return
        self.send_response(status)
        self.end_headers()
        content = f'<think>Hm.</think>\nHere is one:\n"{" ".join(prompt.split()[:8])}"'
        response = {"choices": [{"message": {"content": content}}]}
        self.wfile.write(json.dumps(response if status == 200 else {"error": {"code": "content_filter"}}).encode())

    def log_message(self, *_):
        pass
