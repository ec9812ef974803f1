import json

import pytest
from engines import MockEngine, build_response
from workflows.toy_collection import RERANKER

import lcerank


def test_check_prints_python_result_as_text_and_json(working_directory, run_cli):
    line = f"check data --model {RERANKER} --depth 2 --retriever ql --mu 100"
    expected = lcerank.check("data", model=RERANKER, depth=2, retriever="ql", mu=100)

    text, report = run_cli(line).stdout, json.loads(run_cli(f"{line} --json").stdout)

    assert text == f"{expected}\n" and report == expected.to_json()
    assert text.startswith(
        "3 warnings. 250 documents; 175 training, 25 dev and 50 test queries. First stage: ql (mu=100)"
    )
    assert [finding["name"] for finding in report["findings"]] == ["recall", "few_test_queries", "few_dev_queries"]
    assert all(finding["count"] and finding["example"] and finding["remedy"] for finding in report["findings"])


def test_check_sends_no_test_query_to_engine_and_omits_its_url(working_directory, run_cli):
    with MockEngine(lambda body: build_response(("otter-0", 2.0), ("otter-1", 1.0))) as engine:
        report = run_cli(f"check data --model {RERANKER} --engine {engine.url} --engine-index toy --json").stdout

    assert sum(map(len, engine.batches)) == 200 and "goat" not in str(engine.batches)
    assert json.loads(report)["first_stage"] == "engine (index=toy)" and "127.0.0.1" not in report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--engine URL", "--engine requires --engine-index"),
        ("--engine-index toy", "--engine-index requires --engine URL"),
        ("--engine URL --engine-index toy --retriever ql", "--engine and --retriever are mutually exclusive"),
        ("--engine URL --engine-index toy --engine-template none.json", "The template none.json cannot be read"),
        ("--engine URL --engine-index toy --engine-ca data/corpus.jsonl", "contains no certificate"),
        ("--engine URL --engine-index toy", "2 of 2 documents are not in the corpus"),
    ],
)
def test_check_prints_error_on_invalid_engine_options(working_directory, run_cli, options, message):
    with MockEngine() as engine:
        assert message in run_cli(f"check data {options.replace('URL', engine.url)}", expected_status=1).stderr
