"""The commands of docs/paper.md, on small files with the names and formats of the official ones."""

import gzip
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from models import load_reference, save_random_model
from transformers import AutoTokenizer
from workflows.toy_collection import CORPUS, QUERIES, SPLITS

import lcerank
from lcerank.cli import main

RECIPE = Path(__file__).parents[3] / "recipes/msmarco.toml"

DOCUMENT_IDS = {name: f"D{index}" for index, name in enumerate(CORPUS)}
DOCUMENTS = {DOCUMENT_IDS[name]: (f"http://{name}.example/", name.split("-")[0], body) for name, body in CORPUS.items()}
QUERY_IDS = {name: str(index) for index, name in enumerate(QUERIES, 100)}
QUERY_TEXTS = {QUERY_IDS[name]: text for name, text in QUERIES.items()}
LABELS = {
    split: {QUERY_IDS[query]: DOCUMENT_IDS[min(docs)] for query, docs in qrels.items()}
    for split, qrels in SPLITS.items()
}


def write_gzip_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress("".join(f"{line}\n" for line in lines).encode()))
    return path


def format_query_lines(split):
    return [f"{query}\t{QUERY_TEXTS[query]}" for query in LABELS[split]]


def format_qrels_lines(split):
    return [f"{query} 0 {document} 1" for query, document in LABELS[split].items()]


def run_cli(*arguments):
    assert main(list(map(str, arguments))) == 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def small_recipe_flags(model):
    """Flags for the recipe, with a model and a group count small enough for a test."""
    return ["--recipe", RECIPE, "--model", model, "--max-groups", 4, "--threads", 1]


@pytest.fixture(scope="module")
def official_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("msmarco")
    write_gzip_lines(
        directory / "msmarco-docs.tsv.gz",
        ("\t".join((document_id, *fields)) for document_id, fields in DOCUMENTS.items()),
    )
    for split in "train", "dev":
        write_gzip_lines(directory / f"msmarco-doc{split}-queries.tsv.gz", format_query_lines(split))
        write_gzip_lines(directory / f"msmarco-doc{split}-qrels.tsv.gz", format_qrels_lines(split))
    write_gzip_lines(directory / "docleaderboard-queries.tsv.gz", format_query_lines("test"))
    return directory


STUDY_FLAGS = ["--split", "dev", "--seeds", 1, "--retriever", "bm25", "--experiment", "losses"]


@pytest.fixture(scope="module")
def study_result(official_directory, small_recipe_flags, tmp_path_factory):
    output = tmp_path_factory.mktemp("studied") / "out"
    run_cli("study", official_directory, "-o", output, *small_recipe_flags, *STUDY_FLAGS)
    return output, json.loads((output / "report.json").read_text())


def test_recipe_file_equals_paper_preset():
    assert replace(lcerank.Recipe.read(RECIPE), windows=None) == lcerank.Recipe.preset("paper")


def test_study_joins_url_title_and_body_of_official_files(study_result):
    output, report = study_result
    model_directory = output / report["models"][0]["folder"]

    results = lcerank.Run.read(output / f"runs/{model_directory.name}.bm25.trec").to_dict()

    assert results.keys() == LABELS["dev"].keys()
    query, scores = next(iter(results.items()))
    expected = load_reference(model_directory)[1](
        [(QUERY_TEXTS[query], "[SEP]".join(DOCUMENTS[document])) for document in scores]
    )
    assert list(scores.values()) == pytest.approx(expected[:, 0].tolist(), abs=1e-4)


def test_submission_has_query_document_and_rank(official_directory, study_result, tmp_path):
    output, report = study_result
    corpus, queries = official_directory / "msmarco-docs.tsv.gz", official_directory / "docleaderboard-queries.tsv.gz"
    run_cli("index", corpus, "-o", tmp_path / "index")
    run_cli("search", tmp_path / "index", queries, "--k1", 3.8, "--b", 0.87, "-o", tmp_path / "first.trec")
    models = [output / model["folder"] for model in report["models"]]
    rerank_command = ["rerank", *models, "--run", tmp_path / "first.trec", "--corpus", corpus, "--queries", queries]

    run_cli(*rerank_command, "--format", "msmarco", "-o", tmp_path / "eval.txt.gz")

    run_cli(*rerank_command, "-o", tmp_path / "scored.trec")
    ranked = lcerank.Run.read(tmp_path / "scored.trec").to_dict()
    expected = [
        f"{query}\t{document}\t{rank}" for query in LABELS["test"] for rank, document in enumerate(ranked[query], 1)
    ]
    assert gzip.decompress((tmp_path / "eval.txt.gz").read_bytes()).decode().splitlines() == expected


def test_pretokenized_groups_train_same_model_as_texts(model, small_recipe_flags, tmp_path):
    tokenizer, texts, tokens = AutoTokenizer.from_pretrained(model), [], []

    def encode_passage(document):
        _, title, text = DOCUMENTS[document]
        token_ids = tokenizer.encode(f"{title}[SEP]{text}", add_special_tokens=False)
        return {"title": title, "text": text}, {"pid": document, "passage": token_ids}

    for query, document in list(LABELS["train"].items())[::25]:
        (positive, positive_tokens), (negative, negative_tokens) = encode_passage(document), encode_passage("D249")
        query_tokens = {"qid": query, "query": tokenizer.encode(QUERY_TEXTS[query], add_special_tokens=False)}
        texts.append(json.dumps({"query": QUERY_TEXTS[query], "pos": [positive], "neg": [negative]}))
        tokens.append(json.dumps({"qry": query_tokens, "pos": [positive_tokens], "neg": [negative_tokens]}))

    # Token ids have no separate fields, so naming the fields that they were made from is not an error.
    for name, lines, flags in ("texts", texts, []), ("tokens", tokens, ["--fields", "url,title,text"]):
        path = write_gzip_lines(tmp_path / f"{name}.json.gz", lines)
        run_cli("train", path, "-o", tmp_path / name, *small_recipe_flags, *flags)

    from_texts, from_tokens = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("texts", "tokens"))
    assert from_tokens == from_texts


@pytest.mark.slow
def test_ir_datasets_name_gives_same_study_as_official_files(small_recipe_flags, study_result, tmp_path):
    pytest.importorskip("ir_datasets")
    # These are ir_datasets' download paths, so it downloads nothing.
    home = tmp_path / "msmarco-document"
    document_template = "<DOC>\n<DOCNO>{}</DOCNO>\n<TEXT>\n{}\n{}\n{}\n</TEXT>\n</DOC>"
    write_gzip_lines(
        home / "collection.tsv.gz",
        (document_template.format(document_id, *fields) for document_id, fields in DOCUMENTS.items()),
    )
    for split in "train", "dev":
        write_gzip_lines(home / split / "queries.tsv.gz", format_query_lines(split))
        write_gzip_lines(home / split / "qrels.gz", format_qrels_lines(split))
    command = [
        sys.executable,
        "-m",
        "lcerank",
        "study",
        "msmarco-document",
        "-o",
        "out",
        *map(str, small_recipe_flags + STUDY_FLAGS),
    ]
    (tmp_path / "cwd").mkdir()

    subprocess.run(command, check=True, cwd=tmp_path / "cwd", env=os.environ | {"IR_DATASETS_HOME": str(tmp_path)})

    assert json.loads((tmp_path / "cwd/out/report.json").read_text())["tables"] == study_result[1]["tables"]
