"""`eval`, `search` and `mine` accept every label format that `fit` accepts."""

import json

import pandas as pd
import pytest

from lcerank.data import Dataset, Groups, Run

PLANTS = ["basil", "fern", "ivy", "mint", "orchid", "rose", "sage", "tulip"]
TABLE = pd.DataFrame(
    (f"water {plant}", f"p{2 * index + offset}", text, label, "test" if index < 2 else "train")
    for index, plant in enumerate(PLANTS)
    for offset, (text, label) in enumerate([(f"Water {plant} weekly.", "Exact"), (f"A {plant} pot.", "Off")])
).set_axis(["query", "plant_id", "text", "label", "split"], axis=1)
GRADE_MAP = "Exact=2,Off=0"
FORMS = {  # The label table's columns, and whether it needs the corpus.
    "texts": (["query", "text", "label", "split"], False),
    "texts with a corpus": (["query", "text", "label", "split"], True),
    "texts and ids": (["query", "plant_id", "text", "label", "split"], False),
    "query texts and document ids": (["query", "plant_id", "label", "split"], True),
}


@pytest.fixture(params=FORMS)
def label_form(request, tmp_path, monkeypatch):
    """Write labels.csv and corpus.csv, and return the flags that read them and the dataset that `fit` would get."""
    monkeypatch.chdir(tmp_path)
    columns, needs_corpus = FORMS[request.param]
    TABLE[columns].to_csv("labels.csv", index=False)
    TABLE[["plant_id", "text"]].to_csv("corpus.csv", index=False)
    dataset = Dataset.read("labels.csv", corpus="corpus.csv" if needs_corpus else None, grade_map=GRADE_MAP)
    return f"--grade-map {GRADE_MAP}" + " --corpus corpus.csv" * needs_corpus, dataset


def test_eval_scores_run_with_ids_assigned_by_fit(run_cli, label_form):
    flags, dataset = label_form
    Run.from_dict(dataset.test).write("ideal.trec")

    result = json.loads(run_cli(f"eval labels.csv ideal.trec --per-query --json {flags}").stdout)

    assert [values["nDCG@10"] for values in result["per_query"]["ideal"].values()] == [1.0, 1.0]


def test_mine_uses_only_the_training_split(run_cli, label_form):
    run_cli(f"mine --qrels labels.csv -o groups {label_form[0]}")

    groups = Groups.read("groups")
    positives = {
        query: groups.corpus.get_texts(rows) for query, rows in zip(groups.queries, groups.positives, strict=True)
    }
    assert positives == {f"water {plant}": [f"Water {plant} weekly."] for plant in PLANTS[2:]}


def test_search_learns_from_a_table_and_eval_reads_its_run(run_cli, label_form):
    run_cli("index corpus.csv -o index")

    run_cli(f"search index labels.csv -o run.trec --retriever bm25-tuned --qrels labels.csv --grade-map {GRADE_MAP}")

    result = json.loads(
        run_cli(f"eval labels.csv run.trec --per-query --json --corpus index --grade-map {GRADE_MAP}").stdout
    )
    assert [values["nDCG@10"] for values in result["per_query"]["run"].values()] == [1.0] * len(PLANTS)


def test_eval_and_mine_accept_dataset_directory(run_cli, working_directory):
    dataset = Dataset.read("data")
    Run.from_dict(dataset.test).write("ideal.trec")

    result = json.loads(run_cli("eval data ideal.trec --per-query --json").stdout)
    run_cli("mine --qrels data -o groups")

    assert result["per_query"]["ideal"].keys() == dataset.test.keys()
    assert Groups.read("groups").counts["queries"] == len(dataset.train)
