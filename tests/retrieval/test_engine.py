import base64
import pickle
import shutil
import socket
import ssl
import subprocess
import traceback
from types import SimpleNamespace

import pytest
from engines import MockEngine, build_response
from hypothesis import given
from hypothesis import strategies as st

from lcerank import Run, http_client
from lcerank.errors import InputError
from lcerank.retrieval.engine import Engine, EngineError, connection
from lcerank.retrieval.engine.template import fill_template, load_template

QUERIES = {"q1": "otters", "q2": "falcons"}
HITS = {"d1": 2.0, "d2": 1.0}
BUSY = {"error": {"root_cause": [{"type": "es_rejected_execution_exception", "reason": "queue full"}]}, "status": 429}
FAILED_SHARD = {"total": 2, "successful": 1, "failed": 1, "failures": [{"reason": {"reason": "node left"}}]}


@pytest.fixture
def mock_engine():
    with MockEngine() as engine:
        yield engine


@pytest.fixture(autouse=True)
def sleep_durations(monkeypatch):
    durations = []
    monkeypatch.setattr(http_client, "time", SimpleNamespace(sleep=durations.append))
    for name in connection.USER_VARIABLE, connection.PASSWORD_VARIABLE, connection.API_KEY_VARIABLE:
        monkeypatch.delenv(name, raising=False)
    return durations


def get_query_text(body):
    return body["query"]["multi_match"]["query"]


def test_search_batches_queries_and_returns_hits_per_query(mock_engine):
    queries = {f"q{n}": f'text "{n}"\n\ud83d' if n % 7 else " " for n in range(120)}
    mock_engine.search = lambda body: build_response((get_query_text(body).split('"')[1], 1.5))

    run = Engine(mock_engine.url + "/behind/", "logs-*,a/b").search(queries, k=7)

    assert run.to_dict() == {f"q{n}": {str(n): 1.5} if n % 7 else {} for n in range(120)}
    assert [request.path.partition("?")[0] for request in mock_engine.requests] == ["/behind/logs-*,a%2Fb/_msearch"] * 3
    assert {body["size"] for batch in mock_engine.batches for body in batch} == {7}


@pytest.mark.parametrize("scores", [(None, None, None, None), (1.0, 5.0, 0.5, 0.2)])
def test_search_keeps_engine_order_when_scores_contradict_it(mock_engine, scores):
    mock_engine.search = lambda _: build_response(*zip(["a", "c", "a", "b"], scores, strict=True))

    assert Engine(mock_engine.url, "docs").search({"q": "x"}).to_dict() == {"q": {"a": -1, "c": -2, "b": -4}}


def test_search_retries_transient_failures_and_honours_retry_after(mock_engine, sleep_durations, capsys):
    mock_engine.replies = [(429, BUSY, {"Retry-After": "7"}), (503, "<html>", {}), None]

    assert Engine(mock_engine.url, "docs").search(QUERIES).to_dict() == {"q1": HITS, "q2": HITS}
    assert sleep_durations == [7, 1, 2]
    assert "queue full" not in capsys.readouterr().err


def test_search_resends_only_failed_searches(mock_engine):
    mock_engine.replies = [(200, {"responses": [BUSY, build_response(("d9", 3.0))]}, {})]

    assert Engine(mock_engine.url, "docs").search(QUERIES).to_dict() == {"q1": HITS, "q2": {"d9": 3.0}}
    assert [list(map(get_query_text, batch)) for batch in mock_engine.batches] == [["otters", "falcons"], ["otters"]]


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ({"timed_out": True}, "the search timed out"),
        ({"_shards": FAILED_SHARD}, r"1 of 2 shards succeeded \(node left\)"),
        ({"_shards": {"total": 3, "successful": 2, "failed": 0}}, "2 of 3 shards succeeded"),
        ({"_clusters": {"total": 2, "successful": 1, "skipped": 1}}, "a remote cluster"),
    ],
)
def test_search_raises_on_partial_results(mock_engine, failure, message):
    mock_engine.search = lambda body: build_response(
        ("d1", 1.0), **failure if get_query_text(body) == "falcons" else {}
    )

    with pytest.raises(EngineError, match=f"partial results for query 'q2': {message}.* All 7 attempts failed"):
        Engine(mock_engine.url, "docs").search(QUERIES)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, {"responses": [BUSY, {"error": {"reason": "no [mach]"}, "status": 400}]}, {}), r"'q2'.*no \[mach\]"),
        ((200, "<html>Dashboards</html>", {}), "did not return an OpenSearch or Elasticsearch response"),
        ((302, "", {"Location": "/login"}), "status 302"),
    ],
)
def test_search_raises_on_permanent_error_without_retry(mock_engine, reply, message):
    mock_engine.replies = [reply]

    with pytest.raises(EngineError, match=message):
        Engine(mock_engine.url, "docs").search(QUERIES)
    assert len(mock_engine.requests) == 1


def test_search_raises_after_three_attempts_when_unreachable(sleep_durations):
    with socket.socket() as unused, pytest.raises(EngineError, match=r"No response from .* Check the address"):
        unused.bind(("127.0.0.1", 0))
        Engine(f"http://127.0.0.1:{unused.getsockname()[1]}", "docs").search(QUERIES)
    assert sleep_durations == [0.5, 1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_search_trusts_private_certificate_only_with_ca_file(tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key.pem", "-out", "ca.pem"], cwd=tmp_path, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    secure = MockEngine()
    secure.socket, url = context.wrap_socket(secure.socket, server_side=True), secure.url.replace("http", "https")

    with secure:
        with pytest.raises(EngineError, match=r"CERTIFICATE_VERIFY_FAILED.*--engine-ca"):
            Engine(url, "docs").search(QUERIES)
        assert Engine(url, "docs", ca_file=tmp_path / "ca.pem").search(QUERIES).to_dict()["q1"] == HITS


@pytest.mark.parametrize(
    ("environment", "header"),
    [
        ({"USER": "hidden-name", "PASSWORD": "hidden-word"}, "Basic aGlkZGVuLW5hbWU6aGlkZGVuLXdvcmQ="),
        ({"API_KEY": "hidden-word\n"}, "ApiKey hidden-word"),
    ],
)
def test_credentials_are_sent_but_never_shown(mock_engine, monkeypatch, capsys, environment, header):
    for name, value in environment.items():
        monkeypatch.setenv(f"LCERANK_ENGINE_{name}", value)
    mock_engine.replies = [
        (400, {"error": f"no upstream for hidden-word, {header}"}, {}),
        (403, {"error": {"reason": "no permissions for User [name=hidden-name]"}}, {}),
    ]
    engine = Engine(mock_engine.url, "docs")

    output = f"{engine!r} {pickle.dumps(engine)}"
    for message in "no upstream", "status 403. Set LCERANK_ENGINE_USER":
        with pytest.raises(EngineError, match=message) as error:
            engine.search(QUERIES)
        output += f"{traceback.format_exception(error.value)} {capsys.readouterr()}"

    assert mock_engine.requests[0].headers["Authorization"] == header
    assert "hidden-" not in output
    assert base64.b64encode(b"hidden-name:hidden-word").decode() not in output


@pytest.mark.parametrize("environment", [{"USER": "a"}, {"API_KEY": "hidden\nword"}, {"USER": "a", "API_KEY": "b"}])
def test_invalid_credentials_are_rejected_before_any_request(mock_engine, monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(f"LCERANK_ENGINE_{name}", value)

    with pytest.raises(InputError, match="LCERANK_ENGINE_API_KEY") as error:
        Engine(mock_engine.url, "docs").search(QUERIES)
    assert "hidden" not in str(error.value) and not mock_engine.requests


@pytest.mark.parametrize("url", ["http://me:hidden@{}", "http://{}/?key=hidden", "me:hidden/{}", "http://{}:hidden"])
def test_invalid_url_is_rejected_without_being_quoted(mock_engine, url):
    with pytest.raises(InputError, match="The engine's URL") as error:
        Engine(url.format(mock_engine.url.removeprefix("http://")), "docs")
    assert "hidden" not in str(error.value)


@given(st.text() | st.sampled_from(['"}}, "size": 0', "{{query}}", r"\g<0>\1"]))
def test_fill_template_changes_only_placeholder_values(text):
    def build_body(value):
        scripted = {"script_score": {"script": {"source": "1", "params": {"text": value}}}}
        return {"query": {"bool": {"should": [{"match": {"script": f"about {value}"}}, scripted]}}, "min_score": 1}

    assert fill_template(load_template(build_body("{{query}}")), text) == build_body(text)


@pytest.mark.parametrize(
    ("clause", "text", "expected"),
    [
        ("query_string", "secret:* OR (a/b) >5 ORDER", r"secret\:\* \OR \(a\/b\) \ 5 ORDER"),
        ("simple_query_string", '-a | "b"~2*', r"\-a \| \"b\"\~2\*"),
        ("wildcard", "a*b?\\", "a\\*b\\?\\\\"),
        ("regexp", ".*@", r"\.\*\@"),
    ],
)
def test_fill_template_escapes_clause_syntax(clause, text, expected):
    assert fill_template(load_template({clause: {"query": "{{query}}*"}}), text) == {
        "query": {clause: {"query": expected + "*"}}
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"query": {"match": {"text": "otters"}}}', "no {{query}} found"),
        ('{"query": {"match": {"text": "{{query_string}}"}}}', "query.match.text has {{query_string}}"),
        ('{"query": {"match": {"{{query}}": "x"}}}', "a key under query.match has a placeholder"),
        ('{"query": {"script": {"script": {"source": "{{query}}"}}}}', "would be run as code"),
        ('{"query": {"kql": {"query": "{{query}}"}}}', "would be run as code"),
        ('{"query":\n{{query}}}', "is not JSON.*line 2"),
        ('["{{query}}"]', "is not a JSON object"),
    ],
)
def test_invalid_template_error_names_file(mock_engine, tmp_path, content, message):
    (tmp_path / "mine.json").write_text(content)

    with pytest.raises(InputError, match=f"mine.json.*{message}"):
        Engine(mock_engine.url, "docs", tmp_path / "mine.json")


@pytest.mark.parametrize("scores", [(2.0, 1.0, 1.0, 1.0), (0.0, 0.0, 0.0, 0.0)])
def test_search_keeps_engine_order_and_scores_when_scores_tie(mock_engine, tmp_path, scores):
    doc_ids = ["d", "a", "c", "b"]
    mock_engine.search = lambda _: build_response(*zip(doc_ids, scores, strict=True))

    run = Engine(mock_engine.url, "docs").search({"q": "x"})
    run.write(tmp_path / "run.trec")

    assert list(run.to_dict()["q"]) == list(Run.read(tmp_path / "run.trec").to_dict()["q"]) == doc_ids
    assert list(run.scores) == pytest.approx(scores, rel=1e-12)


def test_search_raises_on_hybrid_query_without_normalization(mock_engine):
    hits = ("a", -9549511920.0), ("a", -4422440400.0), ("a", 1.2), ("b", 0.3), ("a", -9549511920.0)
    mock_engine.search = lambda _: build_response(*hits)

    with pytest.raises(EngineError, match='Add "search_pipeline"'):
        Engine(mock_engine.url, "docs", {"hybrid": {"queries": [{"match": {"text": "{{query}}"}}]}}).search(QUERIES)


@pytest.mark.parametrize(("window", "expected"), [(None, (100, 100)), (50, (50, 50)), (200, (100, 200))])
def test_search_keeps_size_within_rank_window(mock_engine, window, expected):
    rrf = {"retrievers": [{"standard": {"query": {"match": {"rrf": {"query": "{{query}}"}}}}}]}
    template = {"retriever": {"rrf": rrf | ({"rank_window_size": window} if window else {})}}

    Engine(mock_engine.url, "docs", template).search({"q": "otter"})

    ((body,),) = mock_engine.batches
    assert (body["size"], body["retriever"]["rrf"].pop("rank_window_size")) == expected
    assert body["retriever"]["rrf"] == fill_template(rrf, "otter")
