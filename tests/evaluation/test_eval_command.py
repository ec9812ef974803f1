import csv
import io
import json

import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st

from lcerank.cli import main
from lcerank.data import Run
from lcerank.evaluation import evaluate

IDS = st.sampled_from("abcd")


def write_table(path, header, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return str(path)


@given(st.dictionaries(IDS, st.dictionaries(IDS, st.sampled_from([1.0, 2.0, 3.0])), min_size=1))
def test_evaluate_matches_pytrec_eval_after_dropping_identical_ids(results):
    qrels = {query: {"a": 2, "c": 1} for query in results}
    filtered = {query: {doc: score for doc, score in hits.items() if doc != query} for query, hits in results.items()}
    reference = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg"}).evaluate(filtered)

    evaluation = evaluate(qrels, Run.from_dict(results), "nDCG", ignore_identical_ids=True)

    expected = [reference[query]["ndcg"] if filtered[query] else 0 for query in qrels]
    assert evaluation.per_query["nDCG"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("flags", "expected"), [([], 0.5), (["--ignore-identical-ids"], 1.0)])
def test_eval_drops_the_querys_own_document_only_with_the_flag(tmp_path, capsys, flags, expected):
    (tmp_path / "qrels").write_text("x 0 y 1\n")
    (tmp_path / "run").write_text("x Q0 x 1 9 t\nx Q0 y 2 4 t\n")

    assert main(["eval", str(tmp_path / "qrels"), str(tmp_path / "run"), "-m", "MRR", "--json", *flags]) == 0

    assert json.loads(capsys.readouterr().out)["runs"]["run"]["MRR"]["mean"] == expected


def test_eval_per_query_writes_each_id_as_one_inert_cell(tmp_path, capsys):
    expected_cells = {
        "=SUM(A1)": "'=SUM(A1)",
        "@cmd": "'@cmd",
        "-2+3": "'-2+3",
        "-12": "-12",
        '"=2" quoted': '"=2" quoted',
        "a\tb\nc\u2028d": r"a\tb\nc\u2028d",
        "bell\x07\x1b[2J\x9b\u202e": r"bell\x07\x1b[2J\x9b\u202e",
        "长城 007": "长城 007",
    }
    rows = [(query, "d", 1) for query in expected_cells]
    qrels_path = write_table(tmp_path / "qrels.csv", ["query_id", "doc_id", "grade"], rows)
    run_path = write_table(tmp_path / "=run.csv", ["query_id", "doc_id", "score"], rows)

    assert main(["eval", qrels_path, run_path, "-m", "MRR", "--per-query"]) == 0

    output = capsys.readouterr().out
    assert len(output.splitlines()) == 1 + len(rows)
    expected_rows = [["'=run", cell, "1.0000"] for cell in expected_cells.values()]
    assert list(csv.reader(io.StringIO(output), delimiter="\t"))[1:] == expected_rows


def test_eval_escapes_control_characters_in_error_message(tmp_path, capsys):
    assert main(["eval", str(tmp_path / "qrels"), str(tmp_path / "run\x1b[2J")]) == 1

    assert r"run\x1b[2J does not exist" in capsys.readouterr().err
