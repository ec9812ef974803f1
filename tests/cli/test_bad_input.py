"""Invalid input causes a one-line error and a non-zero exit status, before any long operation or file change."""

import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from workflows.toy_collection import PLAIN_BERT, RERANKER

FIT_COMMAND = f"fit data -o out --model {RERANKER}"
TEXT_FLAGS = "--corpus data --queries data/queries.jsonl"
READ_SUMMARY = r"(Read \d+ rows of .*\n(  .*\n)*)*"

FILES = {
    "broken.jsonl": '{"_id": "a", "text": "fine"}\n{"_id": "b", "text": "cut\n',
    "empty.jsonl": "",
    "other.qrels": "otter.alpha 0 D77 1\n",
    "other.trec": "otter.alpha Q0 D77 1 2.0 x\n",
    "one.trec": "otter.alpha Q0 otter-0 1 2.0 x\n",
    "unknown_query.trec": "Q9 Q0 otter-0 1 2.0 x\n",
    "fields.toml": 'fields = ["abstract"]\n',
    "user_files/thesis.txt": "years of work",
}


def read_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent -o out", "absent does not exist"),
        ("fit -o out", "Pass a BEIR directory, or --corpus"),
        (f"{FIT_COMMAND} --queries absent.jsonl", "absent.jsonl"),
        (f"{FIT_COMMAND} --corpus broken.jsonl", "broken.jsonl.*line 2"),
        (f"{FIT_COMMAND} --corpus empty.jsonl", "empty.jsonl.*empty"),
        (f"{FIT_COMMAND} --qrels other.qrels", "other.qrels.*not in the corpus, for example 'D77'"),
        (f"{FIT_COMMAND} --relevance-level 2", "no document has a grade of 2"),
        (f"{FIT_COMMAND} --run other.trec", "other.trec.*'D77'"),
        (f"{FIT_COMMAND} --run one.trec", "no results for any of the 25 dev queries"),
        (f"{FIT_COMMAND} --run bm25.trec --run one.trec", "More than one run.*'otter.alpha'"),
        (f"{FIT_COMMAND} --run bm25.trec --retriever bm25", "Pass one of them"),
        (f"{FIT_COMMAND} --retriever grep", "'grep'. Choose from bm25"),
        (f"{FIT_COMMAND} --recipe fields.toml", "lacks 'abstract' from --fields"),
        (f"{FIT_COMMAND} --epochs 1 --max-groups 5", "Pass one of them"),
        (f"{FIT_COMMAND} --device abacus", "abacus"),
        (f"{FIT_COMMAND} --device cuda:99", "(?i)cuda"),
        (f"{FIT_COMMAND} --max-length 9999", "9,?999"),
        ("fit data -o out --model data/modle", "data/modle"),
        ("fit data -o user_files --overwrite", "did not write, for example 'thesis.txt'"),
        ("fit data -o index --overwrite", "contains a saved index"),
        ("fit data -o data --overwrite", "contains the input data"),
        ("fit data -o one.trec/out", "Cannot write"),
        ("demo -o user_files --overwrite", "thesis.txt"),
        ("demo -o out --model data/modle", "data/modle"),
        ("index broken.jsonl -o out", "line 2"),
        ("index data -o index", "--overwrite"),
        ("search data data/queries.jsonl", "not a saved index"),
        ("search index data/queries.jsonl -o one.trec", "--overwrite"),
        (f"mine --run bm25.trec --qrels other.qrels {TEXT_FLAGS} -o out", "Nothing to train on"),
        ("train absent -o out", "absent"),
        ("train absent -o user_files", "thesis.txt"),
        ("train absent -o out --dev-run bm25.trec", "requires all of --dev-qrels"),
        (f"rerank {RERANKER} --run other.trec {TEXT_FLAGS}", "'D77'"),
        (f"rerank {RERANKER} --run unknown_query.trec {TEXT_FLAGS}", "'Q9'"),
        (f"rerank {RERANKER} --run bm25.trec {TEXT_FLAGS} -o one.trec", "--overwrite"),
        (f"rerank {PLAIN_BERT} --run bm25.trec {TEXT_FLAGS}", "head"),
        ("eval data/qrels/test.tsv absent.trec", "absent.trec"),
        ("eval data/qrels/test.tsv unknown_query.trec", "share no query"),
        ("eval data/qrels/test.tsv bm25.trec bm25.trec", "Duplicate run bm25.trec"),
        ("eval data/qrels/test.tsv bm25.trec -m F1", "not a measure"),
    ],
)
def test_invalid_input_prints_one_line_and_modifies_no_files(indexed_directory, run_cli, line, message):
    (indexed_directory / "user_files").mkdir()
    for name, text in FILES.items():
        (indexed_directory / name).write_text(text)
    contents_before = read_contents(indexed_directory)

    result = run_cli(line, 1)

    assert re.fullmatch(rf"(Building a code search.*\n)?{READ_SUMMARY}lcerank: error: .*\n", result.stderr)
    assert re.search(message, result.stderr)
    assert result.stdout == ""
    assert read_contents(indexed_directory) == contents_before


@pytest.mark.parametrize("line", ["", "fit data", "fit data -o out --threads 0", "fit data -o out --loss hinge", "fly"])
def test_usage_error_prints_one_line_that_refers_to_help(run_cli, line):
    assert re.fullmatch(r"lcerank: error: .* --help\.\n", run_cli(line, 2).stderr)


@pytest.fixture
def empty_hub_url():
    """The URL of a local server that returns the Hub's response for an unknown repository."""

    class NotFoundHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), NotFoundHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("offline", ["0", "1"], ids=["unknown model", "no network"])
def test_unavailable_model_prints_one_line_error(
    working_directory, spawn_cli, empty_hub_url, tmp_path_factory, offline
):
    home = tmp_path_factory.mktemp("hub")
    hub_environment = {
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_ENDPOINT": empty_hub_url,
        "NO_PROXY": "127.0.0.1",
    }

    process = spawn_cli("fit data -o out --model nobody/nothing", HF_HUB_OFFLINE=offline, **hub_environment)

    assert re.fullmatch(rf"{READ_SUMMARY}lcerank: error: .*nobody/nothing.*\n", process.communicate()[1])
    assert process.returncode == 1
    assert [path.name for path in working_directory.iterdir()] == ["data"]
