import io
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from serving.examples import QUERY, post_json, read_metric, wait_until
from workflows.toy_collection import RERANKER

from lcerank import Pipeline, Reranker, Server
from lcerank.workflows.pipeline import describe_rerank_routes


def test_ask_prints_pipeline_results_for_arguments_and_stdin_lines(indexed_directory, run_cli, monkeypatch):
    pipeline = Pipeline.load(RERANKER, "index", depth=7)
    queries = ["otter eats", "wolf sleeps"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n".join(queries)))

    lines = run_cli(f"ask {RERANKER} - --index index --depth 7 -k 2 --json").stdout.splitlines()
    text_output = run_cli(f"ask {RERANKER} --index index --depth 7 otter eats").stdout

    assert [json.loads(line) for line in lines] == [
        {"query": query, "results": [asdict(result) for result in pipeline.search(query, 2)]} for query in queries
    ]
    top_result = pipeline.search("otter eats")[0]
    details = f"first-stage rank {top_result.first_stage_rank}, relevance probability {top_result.probability:.3f}"
    assert f"1. {top_result.id}  ({details})\n     {top_result.text}\n" in text_output


def test_ask_escapes_terminal_control_characters_in_documents(working_directory, run_cli):
    (working_directory / "odd.jsonl").write_text(json.dumps({"_id": "a", "text": "otter \x1b[2J \x9b2J end"}))
    run_cli("index odd.jsonl -o index")

    assert r"otter \x1b[2J \x9b2J end" in run_cli(f"ask {RERANKER} --index index otter").stdout


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_serve_finishes_accepted_requests_and_exits_zero_on_signal(indexed_directory, spawn_cli, stop_signal):
    process = spawn_cli(f"serve {RERANKER} --index index --port 0", LCERANK_API_KEY="")
    ready_line = next(line for line in process.stderr if line.startswith("Ready at"))
    server = SimpleNamespace(url=ready_line.split()[2].rstrip("."))
    documents = [f"{index} " + "word " * 500 for index in range(300)]

    assert post_json(server, {"query": "otter"}, "/search").json()["results"][0]["id"].startswith("otter")
    with ThreadPoolExecutor() as executor:
        response_future = executor.submit(post_json, server, {"query": QUERY, "documents": documents})
        wait_until(lambda: read_metric(server, "lcerank_requests_in_progress"))
        process.send_signal(stop_signal)

    assert len(response_future.result().json()["results"]) == len(documents)
    assert process.stderr.read() == "Finishing the requests in progress.\n"
    assert process.wait() == 0


def test_serve_describes_rerank_routes_and_search_separately(indexed_directory, run_cli, monkeypatch):
    monkeypatch.setattr(Server, "wait", lambda _: None)
    monkeypatch.setattr("gc.freeze", lambda: None)

    lines = run_cli(f"serve {RERANKER} --index index --blend 0.5 --port 0").stderr.splitlines()

    assert [line.startswith("/search: ") for line in lines if "blend 0.5" in line] == [True]
    assert describe_rerank_routes(Reranker.load(RERANKER)) in lines
