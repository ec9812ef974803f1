"""Real clients, configured with only the URL and the key."""

import json
import os
import subprocess
from pathlib import Path

import cohere
import pytest
from pytest import approx
from serving.examples import KEY, QUERY, TEXTS, compute_expected_ranking, get_ranking

_TEST_DIRECTORY = Path(__file__).parent
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HAYSTACK_TELEMETRY_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
}


@pytest.mark.parametrize("client_class", [cohere.Client, cohere.ClientV2])
def test_cohere_sdk_reranks_and_raises_typed_errors(keyed_server, client_class):
    client, arguments = (
        client_class(KEY, base_url=keyed_server.url),
        {"model": "rerank-v3.5", "query": QUERY, "documents": TEXTS},
    )

    response = client.rerank(**arguments, top_n=3)

    order, scores = compute_expected_ranking()
    assert get_ranking(response.dict()["results"]) == (order[:3], approx(scores[:3], rel=1e-3))
    assert response.meta.tokens.input_tokens > 0
    with pytest.raises(cohere.UnauthorizedError):
        client_class("wrong", base_url=keyed_server.url).rerank(**arguments)
    with pytest.raises(cohere.UnprocessableEntityError, match="top_n"):
        client.rerank(**arguments, top_n=-1)


def test_cohere_v1_sdk_receives_document_objects(keyed_server):
    documents = [{"text": text, "shelf": str(index)} for index, text in enumerate(TEXTS)]

    response = cohere.Client(KEY, base_url=keyed_server.url).rerank(
        query=QUERY, documents=documents, return_documents=True
    )

    assert [result.document.dict() for result in response.results] == [
        documents[index] for index in compute_expected_ranking()[0]
    ]


@pytest.mark.clients
@pytest.mark.parametrize(
    ("framework", "apis"),
    [
        ("langchain", ["cohere"]),
        ("llama-index", ["cohere", "jina", "text-embeddings-inference"]),
        ("haystack", ["jina"]),
        ("voyage", ["voyage"]),
    ],
)
def test_framework_client_reranks_through_server(keyed_server, framework, apis):
    """Each framework has a separate environment, defined in `clients`, because they pin different Cohere SDKs."""
    python = Path(
        os.environ.get("LCERANK_CLIENTS", _TEST_DIRECTORY.parents[1] / ".venv-clients"), framework, "bin/python"
    )
    script = _TEST_DIRECTORY / "clients" / f"rerank_with_{framework.replace('-', '_')}.py"

    request = json.dumps([keyed_server.url, KEY, QUERY, TEXTS])
    output = subprocess.check_output([python, script], input=request, text=True, env=os.environ | _NO_TELEMETRY)

    expected = [
        [TEXTS[index], approx(score, rel=1e-3)] for index, score in zip(*compute_expected_ranking(), strict=True)
    ]
    assert json.loads(output) == dict.fromkeys(apis, expected[:2])
