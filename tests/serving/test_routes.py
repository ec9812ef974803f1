import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
from models import TINY, load_passages
from pytest import approx
from scipy.special import expit
from serving.examples import (
    QUERY,
    REQUEST,
    TEXTS,
    compute_expected_ranking,
    compute_logits,
    get_ranking,
    post_json,
    read_metric,
    send_request,
)
from transformers import AutoTokenizer

from lcerank import Reranker, Server
from lcerank.nn.hub import resolve_model_directory
from lcerank.reranking.calibration import Calibration
from lcerank.reranking.policy import Policy


def request_logits(server, texts, **options):
    """Return the logits in request order."""
    results = post_json(server, {"query": QUERY, "texts": texts, "raw_scores": True} | options, "/rerank").json()
    return [result["score"] for result in sorted(results, key=lambda result: result["index"])]


@pytest.mark.parametrize("path", ["/v2/rerank", "/v1/rerank", "/rerank"])
def test_rerank_returns_sorted_reference_probabilities_without_extra_result_keys(server, path):
    response = post_json(server, path=path).json()

    order, scores = compute_expected_ranking()
    assert get_ranking(response["results"]) == (order, approx(scores, rel=1e-3))
    assert all(result.keys() == {"index", "relevance_score"} for result in response["results"])
    tokens = AutoTokenizer.from_pretrained(TINY)([QUERY] * len(TEXTS), TEXTS)["input_ids"]
    assert (response["model"], response["usage"]) == (TINY, {"total_tokens": sum(map(len, tokens))})


def test_rerank_omits_model_path_from_response():
    directory = resolve_model_directory(TINY)
    with Server(directory, port=0) as local:
        assert post_json(local).json()["model"] == directory.name


def test_texts_request_returns_array(server):
    results = post_json(server, {"query": QUERY, "texts": TEXTS, "return_text": True}, "/rerank").json()

    assert results == [
        {"index": i, "score": approx(p, rel=1e-3), "text": TEXTS[i]}
        for i, p in zip(*compute_expected_ranking(), strict=True)
    ]
    assert request_logits(server, TEXTS) == approx(compute_logits(TEXTS), abs=1e-4)


def test_rerank_accepts_nulls_unknown_fields_and_oversized_numbers(server):
    unusual_fields = {"model": None, "top_n": 10**30, "max_tokens_per_doc": 10**30, "priority": 3, "rank_fields": None}
    body = unusual_fields | {"query": QUERY, "documents": [text or None for text in TEXTS], "texts": None}

    for path in "/v2/rerank", "/v1/rerank", "/rerank":
        assert get_ranking(post_json(server, body, path).json()["results"])[0] == compute_expected_ranking()[0]
    assert len(post_json(server, REQUEST | {"top_n": 1}).json()["results"]) == 1
    assert post_json(server, REQUEST | {"documents": []}).json()["results"] == []


def test_rerank_reads_model_fields_or_rank_fields_and_returns_whole_object(server):
    document = {"id": 7, "text": "They eat fish.", "title": "Otters", "year": 1999}
    body = {"query": QUERY, "documents": [document], "return_documents": True}

    for fields, text in [(None, "Otters They eat fish."), (["year", "absent", "title"], "1999 Otters")]:
        (result,) = post_json(server, body | {"rank_fields": fields}, "/v1/rerank").json()["results"]
        score = approx(expit(compute_logits([text]))[0], rel=1e-3)
        assert result == {"index": 0, "relevance_score": score, "document": document}


def test_rerank_scores_and_returns_lone_surrogate(server):
    text = "Otters eat \ud83d fish."
    body = {"query": QUERY + "\ud83d", "documents": [text], "return_documents": True, "max_tokens_per_doc": 2}

    assert post_json(server, body, "/v1/rerank").json()["results"][0]["document"] == {"text": text}
    assert post_json(server, body).status_code == 200
    assert post_json(server, {"query": body["query"]}, "/search").status_code == 200


def test_rerank_applies_requested_truncation(server):
    text = "Otters eat fish. " + "the camel " * 3000 + "Otters eat crabs."
    capacity = 512 - 3 - len(AutoTokenizer.from_pretrained(TINY).tokenize(QUERY))
    tokens = AutoTokenizer.from_pretrained(TINY).tokenize(text)
    end = " ".join(tokens[-capacity:]).replace(" ##", "")

    assert request_logits(server, [text]) == approx(compute_logits([text]), abs=1e-4)
    for direction in "left", "Left":
        assert request_logits(server, [text, "short"], truncation_direction=direction) == approx(
            compute_logits([end, "short"]), abs=1e-4
        )
    (result,) = post_json(server, {"query": QUERY, "documents": [text], "max_tokens_per_doc": 3}).json()["results"]
    assert result["relevance_score"] == approx(expit(compute_logits(["Otters eat"]))[0], rel=1e-3)
    assert request_logits(server, ["the " * capacity], truncate=False) == approx(
        compute_logits(["the " * capacity]), abs=1e-4
    )
    too_long = post_json(server, {"query": QUERY, "texts": ["the " * (capacity + 1)], "truncate": False}, "/rerank")
    assert too_long.status_code == 413


def test_windowed_model_reads_whole_document_unless_limited():
    text = "the camel " * 200 + "Otters eat fish."
    reranker = Reranker.load(TINY, precision="fp32", max_length=64, windows="max")

    with Server(reranker, port=0) as server:
        whole, limited = (
            post_json(server, {"query": QUERY, "documents": [text], "max_tokens_per_doc": max_tokens}).json()[
                "results"
            ][0]
            for max_tokens in (4096, 200)
        )

    expected = expit(reranker.score([(QUERY, text), (QUERY, "the camel " * 100)]))
    assert [whole["relevance_score"], limited["relevance_score"]] == approx(expected, rel=1e-3)
    assert expected[0] > 10 * expected[1]


def test_rerank_accepts_empty_large_and_many_documents(server):
    large = "Otters eat fish and crabs. " * 40_000
    texts = ["", large, *(f"Otter number {number}" for number in range(998))]

    scores = request_logits(server, texts)

    assert len(large) > 2**20
    assert scores[:2] == approx(compute_logits(["", large[:5000]]), abs=1e-4)
    assert scores[2::100] == approx(compute_logits(texts[2::100]), abs=1e-4)


def test_rerank_returns_calibrated_scores_in_logit_order_when_saturated(reranker):
    calibrated = Reranker(*reranker.members)
    calibrated.policy = Policy(calibration=Calibration(slope=0.5, intercept=1))

    with Server(calibrated, port=0) as server:
        unsaturated = post_json(server).json()["results"]
        calibrated.policy = Policy(calibration=Calibration(intercept=100))
        saturated = post_json(server)

    order = compute_expected_ranking()[0]
    assert get_ranking(unsaturated) == (order, approx(expit(0.5 * compute_logits(TEXTS)[order] + 1), rel=1e-3))
    assert get_ranking(saturated.json()["results"])[0] == order
    assert saturated.text.count('"relevance_score":1.0}') == len(TEXTS)  # OpenSearch cannot read a bare 1.


def test_duplicate_documents_tie_and_keep_request_order(server):
    other_texts = [text for _, text in load_passages()[:60]]

    order, scores = get_ranking(
        post_json(server, REQUEST | {"documents": [TEXTS[1], *other_texts, TEXTS[1]]}).json()["results"]
    )

    assert order[:2] == [0, len(other_texts) + 1]
    assert scores[0] == scores[1]


def test_concurrent_requests_receive_their_own_scores(server):
    requests = [[text for _, text in load_passages()[start : start + 3]] for start in range(24)]

    with ThreadPoolExecutor(12) as clients:
        responses = list(clients.map(lambda texts: request_logits(server, texts), requests))

    assert responses == [approx(compute_logits(texts), abs=1e-4) for texts in requests]
    assert read_metric(server, "lcerank_queued_tokens") == 0


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v2/rerank", '{"query": ', 400, "not JSON"),
        ("/v2/rerank", b'{"query": "\xff"}', 400, "not UTF-8"),
        ("/v2/rerank", "[" * 100_000, 400, "nested more than 100 levels"),
        ("/v2/rerank", "", 422, "The body: Field required"),
        ("/v2/rerank", "[]", 422, "The body: "),
        ("/v2/rerank", {"documents": []}, 422, "query: Field required"),
        ("/v2/rerank", {"query": "q", "documents": ["a", 3]}, 422, "documents[1]: "),
        ("/v2/rerank", REQUEST | {"top_n": -1}, 422, "top_n: "),
        ("/rerank", {"query": "q", "texts": "one"}, 422, "texts: "),
        ("/rerank", {"texts": []}, 422, "query: Field required"),
        (
            "/v1/rerank",
            {"query": "q", "documents": [{"title": "a", "plot": "Otters eat fish and crabs."}]},
            422,
            "'plot'",
        ),
        ("/v2/rerank", REQUEST | {"top_n": 10**100}, 400, "over 100 digits"),
        ("/search", {"query": "q", "filter": {"year": 1999}}, 422, "unknown key 'filter'"),
        ("/v1/rerank", {"query": "q", "documents": [{"text": "a"}], "rank_fields": ["txet"]}, 422, "'txet'"),
        ("/search", {"query": "q" * 10_001}, 422, "at most 10,000"),
        ("/v3/rerank", REQUEST, 404, "/docs"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_returns_non_retryable_status_and_message(server, path, body, status, message):
    response = post_json(server, body, path)

    error = response.json()
    assert (response.status_code, error["error_type"]) == (status, "Validation")
    assert message in error["message"] == error["detail"] == error["error"]


def test_search_returns_pipeline_and_first_stage_results(server, pipeline):
    response = post_json(server, {"query": "the otter eats", "k": 4, "return_first_stage": True}, "/search").json()

    assert response["results"] == [asdict(result) for result in pipeline.search("the otter eats", 4)]
    first_stage = pipeline.retriever.search({"q": "the otter eats"}, 4).to_dict()["q"]
    assert [(result["id"], result["first_stage_score"]) for result in response["first_stage"]] == [*first_stage.items()]
    assert post_json(server, {"query": "xyzzy"}, "/search").json()["results"] == []


def test_search_without_index_returns_remedy(reranker):
    with Server(reranker, port=0) as server:
        assert "--index" in post_json(server, {"query": QUERY}, "/search").json()["message"]
        assert send_request(server, "GET", "/", follow_redirects=True).url.path == "/docs"


def test_rerank_reads_content_field_and_warns_of_unread_prose(server):
    texts = ["Camels store fat in their humps for months.", "Otters eat fish and crabs in rivers."]
    documents = [{"title": "Zoo", "content": text, "caption": "A photo at the zoo"} for text in texts]

    response = post_json(server, {"query": QUERY, "documents": documents}, "/v1/rerank").json()

    scores = compute_expected_ranking([f"Zoo {text}" for text in texts])[1]
    assert get_ranking(response["results"]) == ([1, 0], approx(scores, rel=1e-3))
    assert "caption" in response["meta"]["warnings"][0]


@pytest.mark.parametrize(
    ("path", "documents_key", "flag"), [("/rerank", "texts", "truncate"), ("/v1/rerank", "documents", "truncation")]
)
def test_disabled_truncation_rejects_long_query_only_if_pair_does_not_fit(server, path, documents_key, flag):
    body = {documents_key: ["Otters eat fish."], flag: False}

    assert post_json(server, body | {"query": "otter " * 400}, path).status_code == 200
    assert post_json(server, body | {"query": "otter " * 510}, path).status_code == 413


@pytest.mark.parametrize("padding", ["otter " * 400, " " * 5000], ids=["words", "spaces"])
def test_rerank_reads_whole_long_query_if_pair_fits(server, padding):
    query = padding + QUERY

    assert request_logits(server, TEXTS[:2], query=query) == approx(compute_logits(TEXTS[:2], query), abs=1e-4)


def test_returned_document_has_null_for_non_finite_numbers(server):
    document = '{"title": NaN, "text": "Otters eat fish.", "price": [Infinity, -1e999, 1.5]}'
    body = f'{{"query": "{QUERY}", "return_documents": true, "documents": [{document}]}}'

    (result,) = json.loads(post_json(server, body, "/v1/rerank").text, parse_constant=pytest.fail)["results"]

    assert result["document"] == {"title": None, "text": "Otters eat fish.", "price": [None, None, 1.5]}
    assert result["relevance_score"] == approx(expit(compute_logits(["Otters eat fish."]))[0], rel=1e-3)


@pytest.mark.parametrize("path", ["/v2/rerank", "/v1/rerank", "/rerank"])
def test_rerank_follows_vllm_voyage_and_langchain4j_conventions(server, path):
    order = compute_expected_ranking()[0]

    response = post_json(server, REQUEST | {"top_n": 0}, path).json()

    assert get_ranking(response["results"])[0] == order
    assert response["meta"]["billed_units"] == {"search_units": 1}
    assert get_ranking(post_json(server, REQUEST | {"top_k": 2}, path).json()["results"])[0] == order[:2]


def test_voyage_results_contain_documents_as_strings(server):
    response = post_json(server, REQUEST | {"top_k": 1, "return_documents": True}, "/v1/rerank").json()

    assert response["data"] == [response["results"][0] | {"document": TEXTS[1]}]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": "jina-reranker-v3"}, {"text": TEXTS[1]}),
        ({"model": "jina-reranker-v3", "return_documents": False}, None),
        ({"model": "rerank-v3.5"}, None),
    ],
)
def test_documents_are_returned_by_default_only_for_jina_models(server, options, expected):
    assert post_json(server, REQUEST | options, "/v1/rerank").json()["results"][0].get("document") == expected


def test_info_has_fields_that_dify_reads(server):
    info = send_request(server, "GET", "/info").json()

    assert list(info["model_type"]) == ["reranker"]
    assert (info["max_input_length"], info["max_client_batch_size"]) == (512, 10_000)
