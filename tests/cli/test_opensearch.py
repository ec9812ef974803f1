"""Tests against a real OpenSearch. The reference is its response to a single `_search` request."""

import json
from types import SimpleNamespace

import httpx2
import pytest
from engines import run_opensearch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from workflows.toy_collection import CORPUS, QUERIES, RERANKER

from lcerank import Engine, Run, evaluate, http_client, read_qrels
from lcerank.retrieval.engine import EngineError, connection

pytestmark = pytest.mark.opensearch

MATCH_QUERY = {"match": {"text": "{{query}}"}}
EXTRA_DOCUMENTS = {"logic": "and or not to 5", "odd": "a*b?(c).d"}
QUERY_SYNTAX_TOKENS = [
    *'+-=&|><!(){}[]^"~*?:\\/ \n',
    " ",
    " ",
    "AND",
    "OR",
    "NOT",
    "TO",
    "&&",
    "||",
    "text:",
    "otter",
    "fox",
    "5",
]


@pytest.fixture(scope="module")
def url():
    with run_opensearch() as address, httpx2.Client(base_url=address, timeout=120) as client:
        client.get("/_cluster/health", params={"wait_for_status": "yellow", "timeout": "100s"}).raise_for_status()
        for index, field_type in {"toy": "text", "numbers": "long"}.items():
            fields = {"text": {"type": field_type}, "raw": {"type": "keyword"}, "position": {"type": "long"}}
            body = {"settings": {"number_of_shards": 2, "number_of_replicas": 0}, "mappings": {"properties": fields}}
            client.put(f"/{index}", json=body).raise_for_status()
        lines = [
            f"{json.dumps({'index': {'_id': key}})}\n{json.dumps({'text': text, 'raw': text, 'position': index})}\n"
            for index, (key, text) in enumerate((CORPUS | EXTRA_DOCUMENTS).items())
        ]
        result = client.post(
            "/toy/_bulk?refresh", content="".join(lines), headers={"Content-Type": "application/x-ndjson"}
        )
        assert not result.json()["errors"]
        yield address


def search_directly(url, text, k=300):
    results = httpx2.post(f"{url}/toy/_search", json={"query": {"match": {"text": text}}, "size": k}, timeout=60).json()
    return {hit["_id"]: hit["_score"] for hit in results["hits"]["hits"]}


def test_default_template_returns_engine_results(url):
    queries = {"a": "otter eats leaves", "b": "no such words", "c": "fox"}

    for query_id, results in Engine(url, "toy").search(queries, 300).to_dict().items():
        expected = search_directly(url, queries[query_id])
        assert (list(results), results) == (list(expected), pytest.approx(expected, rel=1e-12))


@settings(max_examples=60)
@given(st.lists(st.sampled_from(QUERY_SYNTAX_TOKENS), min_size=1, max_size=8).map("".join))
@example("otter AND NOT fox")
@example("position:>5 OR *")
@example('fox) OR (raw:* "')
@example("<")
def test_query_string_treats_any_text_as_plain_words(url, text):
    templates = [
        {"query_string": {"query": "{{query}}", "default_field": "text"}},
        {"query_string": {"query": "text:({{query}})"}},
        {"simple_query_string": {"query": "{{query}}", "fields": ["text"]}},
    ]
    expected = pytest.approx(search_directly(url, text), rel=1e-5)

    for template in templates:
        assert Engine(url, "toy", template).search({"q": text}, 300).to_dict()["q"] == expected


@pytest.mark.parametrize("template", [{"wildcard": {"raw": "{{query}}*"}}, {"regexp": {"raw": "{{query}}.*"}}])
def test_pattern_query_treats_text_literally(url, template):
    results = Engine(url, "toy", template).search({"odd": "a*b?(c)", "star": "*", "dot": ".", "at": "@"}).to_dict()

    assert results == {"odd": {"odd": 1.0}, "star": {}, "dot": {}, "at": {}}


def test_sorted_search_keeps_order_with_id_field(url):
    engine = Engine(url, "toy", {"query": MATCH_QUERY, "sort": [{"position": "asc"}], "from": 3}, id_field="position")

    assert list(engine.search({"q": "otter"}).to_dict()["q"]) == ["0", "1", "2", "3", "4"]


def test_secondary_sort_orders_tied_scores(url):
    template = {"query": {"constant_score": {"filter": MATCH_QUERY}}, "sort": ["_score", {"position": "asc"}]}

    results = Engine(url, "toy", template, id_field="position").search({"q": "otter"}).to_dict()["q"]

    assert list(results) == ["0", "1", "2", "3", "4"]


def test_search_pipeline_can_read_document_source(url):
    """Like the rerank processor, which is a plugin, rename_field reads `_source`. It fails if the field is absent."""
    pipeline = {"response_processors": [{"rename_field": {"field": "text", "target_field": "body"}}]}
    httpx2.put(f"{url}/_search/pipeline/rename", json=pipeline, timeout=60).raise_for_status()
    template = {"query": MATCH_QUERY, "search_pipeline": "rename"}

    assert list(Engine(url, "toy", template).search({"q": "otter"}).to_dict()["q"]) == list(
        search_directly(url, "otter")
    )
    with pytest.raises(EngineError, match="missing field text"):
        Engine(url, "toy", template | {"_source": False}).search({"q": "otter"})


@pytest.mark.parametrize(
    ("index", "options", "message"),
    [
        (
            "toy,numbers",
            {"template": MATCH_QUERY},
            r"partial results for query 'q': 2 of 4 shards succeeded \(failed to",
        ),
        ("missing", {}, r"status 404 \(no such index \[missing\]\)"),
        ("missing-*", {}, "has no index that matches"),
        ("toy", {"template": {"mach": {"text": "{{query}}"}}}, r"status 400 \(unknown query \[mach\]"),
        ("toy", {"id_field": "isbn"}, "has 0 values in the field 'isbn'"),
    ],
)
def test_errors_quote_engine_reason(url, monkeypatch, index, options, message):
    monkeypatch.setattr(http_client, "time", SimpleNamespace(sleep=lambda _: None))

    with pytest.raises(EngineError, match=message):
        Engine(url, index, **options).search({"q": "otter"})


def test_fit_with_engine_negatives_improves_on_engine(url, working_directory, run_cli, monkeypatch):
    monkeypatch.setenv(connection.API_KEY_VARIABLE, "hidden-word")
    (working_directory / "search.json").write_text(json.dumps({"query": MATCH_QUERY}))
    engine = f"--engine {url} --engine-index toy --engine-template search.json"

    result = run_cli(
        f"fit data -o out {engine} --model {RERANKER} --max-groups 400 --learning-rate 1e-3 --no-shortcuts"
    )

    written = b"".join(path.read_bytes() for path in (working_directory / "out").rglob("*") if path.is_file())
    assert b"hidden-word" not in written + (result.stdout + result.stderr).encode() and url.encode() not in written
    first_stage = Run.read("out/runs/first_stage.trec").to_dict()
    assert len(first_stage) == 50
    assert all(
        results == pytest.approx(search_directly(url, QUERIES[query_id]), rel=1e-5)
        for query_id, results in first_stage.items()
    )
    labels = read_qrels("out/runs/qrels.txt")
    first_stage_means, final_means = (
        evaluate(labels, Run.read(f"out/runs/{name}.trec")).mean for name in ("first_stage", "final")
    )
    assert final_means["nDCG@10"] > first_stage_means["nDCG@10"] + 0.1


def test_search_and_mine_use_engine_results(url, working_directory, run_cli):
    run_cli(f"search toy data/queries.jsonl --engine {url} -o engine.trec")
    inputs = "--corpus data --queries data/queries.jsonl --qrels data/qrels/train.tsv"
    run_cli(f"mine {inputs} --engine {url} --engine-index toy -o groups.jsonl")

    results = Run.read("engine.trec").to_dict()
    groups = [json.loads(line) for line in (working_directory / "groups.jsonl").read_text().splitlines()]
    assert results["fox.beta"] == pytest.approx(search_directly(url, "fox beta"), rel=1e-5)
    assert (len(results), len(groups)) == (250, 175)
    assert all(len(group["neg"]) == 4 and group["query"].split()[0] in group["neg"][0] for group in groups)
