"""Downloads, with the real huggingface_hub client against a local server that implements the Hub's routes."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from lcerank.errors import MissingExtraError, ModelError
from lcerank.nn.hub import resolve_model_directory

OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40
COMMITS = {
    "main": NEW_COMMIT,
    "v1": OLD_COMMIT,
    "refs/pr/1": OLD_COMMIT,
    OLD_COMMIT: OLD_COMMIT,
    NEW_COMMIT: NEW_COMMIT,
}
SHARDS = {"weight_map": {"a": "weights-1.safetensors", "b": "parts/weights[2].safetensors"}}
FILES = {
    OLD_COMMIT: {"config.json": "{}", "pytorch_model.bin": "old"},
    NEW_COMMIT: {"config.json": "{ }", "model.safetensors.index.json": json.dumps(SHARDS), "pytorch_model.bin": "new"}
    | {name: name for name in SHARDS["weight_map"].values()},
}


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        segments = list(map(unquote, urlsplit(self.path).path.removeprefix("/api/models").split("/")))
        _, _, name, action, revision, *path = segments
        if revision not in COMMITS:
            return self.send_body(404, "", {"X-Error-Code": "RevisionNotFound"})
        commit = COMMITS[revision]
        if action == "revision":
            return self.send_body(200, json.dumps({"id": name, "sha": commit}), {})
        digests = {path: hashlib.sha1(text.encode()).hexdigest() for path, text in FILES[commit].items()}
        if action == "tree":
            tree = [{"type": "file", "path": p, "size": len(FILES[commit][p]), "oid": digests[p]} for p in digests]
            return self.send_body(200, json.dumps(tree), {})
        if name == "gated":
            return self.send_body(401, "", {"X-Error-Code": "GatedRepo"})
        file_name = "/".join(path)
        return self.send_body(200, FILES[commit][file_name], {"X-Repo-Commit": commit, "ETag": digests[file_name]})

    do_HEAD = do_GET

    def send_body(self, status, body, headers):
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode() * (self.command == "GET"))


@pytest.fixture(autouse=True)
def _local_hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield
        server.shutdown()


def test_resolve_model_directory_downloads_shards_named_in_index_without_progress_bar(capfd):
    directory = resolve_model_directory("team/model")
    files = {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}
    assert files == FILES[NEW_COMMIT].keys() - {"pytorch_model.bin"}
    assert "Fetching" not in capfd.readouterr().err


@pytest.mark.parametrize("revision", ["v1", "refs/pr/1", OLD_COMMIT])
def test_resolve_model_directory_downloads_pinned_revision(revision):
    assert (resolve_model_directory(f"team/model@{revision}") / "pytorch_model.bin").read_text() == "old"


@pytest.mark.parametrize(("name", "message"), [("team/gated", "is gated"), ("team/model@v9", "has no revision 'v9'")])
def test_resolve_model_directory_names_cause_of_failed_download(name, message):
    with pytest.raises(ModelError, match=message):
        resolve_model_directory(name)


def test_resolve_model_directory_prefers_hub_name_to_directory_with_publisher_name(tmp_path):
    cached = resolve_model_directory("team/model")
    for name in "team", "cross-encoder":
        (tmp_path / name).mkdir()
    assert resolve_model_directory("team/model") == cached
    assert resolve_model_directory("cross-encoder/model").name == NEW_COMMIT
    with pytest.raises(ModelError, match="Check the path"):
        resolve_model_directory("team/modle")


def test_resolve_model_directory_names_package_when_import_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(MissingExtraError, match="huggingface_hub cannot be imported"):
        resolve_model_directory("team/model")
