"""End-to-end tests of `lcerank fit` and `lcerank demo`."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from workflows.toy_collection import CORPUS, PLAIN_BERT, QUERIES, RERANKER, SPLITS, write_toy_collection

import lcerank

QUICK_FLAGS = f"--model {RERANKER} --max-groups 8 --no-shortcuts"


@pytest.fixture(scope="module")
def fit_result(run_cli, tmp_path_factory):
    """An output directory with a space in its name, and the completed `fit` process."""
    directory = tmp_path_factory.mktemp("fit")
    data_directory, output_directory = write_toy_collection(directory / "my data"), directory / "my out"
    paths = shlex.join([str(data_directory), "-o", str(output_directory)])
    return output_directory, run_cli(f"fit {paths} --model {RERANKER} --max-groups 200 --learning-rate 5e-4")


def read_report(output_directory):
    return json.loads(Path(output_directory, "report.json").read_text())


def test_tuned_model_outperforms_first_stage_and_starting_model(fit_result):
    output_directory, result = fit_result
    means = {
        run: values["nDCG@10"]["mean"] for run, values in read_report(output_directory)["comparison"]["runs"].items()
    }

    assert means["tuned"] > max(means["first_stage"], means["base"]) + 0.2
    verdict = result.stdout.splitlines()[0]
    assert verdict.startswith("Ship the tuned model")
    assert "is significantly better than the first stage" in verdict
    assert "is significantly better than the starting model alone" in verdict


def test_fit_prints_time_estimate_to_stderr(fit_result):
    _, result = fit_result

    assert "175 training, 25 dev and 50 test queries" in result.stderr
    assert "to train on 200 groups" in result.stderr
    assert "to test on 50 of 50 queries" in result.stderr


def test_eval_reproduces_fit_table_from_saved_runs(fit_result, run_cli):
    output_directory, result = fit_result
    files = shlex.join(
        str(output_directory / "runs" / name)
        for name in ("qrels.txt", "first_stage.trec", "base.trec", "tuned.trec", "final.trec")
    )

    _, means, *_ = run_cli(f"eval {files}").stdout.split("\n\n")
    assert means in result.stdout
    assert json.loads(run_cli(f"eval {files} --json").stdout) == read_report(output_directory)["comparison"]


def test_report_records_settings_counts_and_timings(fit_result):
    output_directory, result = fit_result
    report = read_report(output_directory)

    assert report["version"] == 1
    assert (report["settings"]["learning_rate"], report["settings"]["first_stage"]) == (5e-4, "bm25")
    assert (report["counts"]["documents"], report["counts"]["mining"]["kept"]) == (250, 175)
    assert 0 < report["seconds"]["training"] < report["seconds"]["total"]
    assert report["training"]["history"]
    assert report["shortcuts"]["advice"][0] in result.stdout


def test_printed_rerank_command_reproduces_final_run(fit_result):
    output_directory, result = fit_result
    command = result.stdout.splitlines()[-1]

    subprocess.run(command, shell=True, check=True)

    written = Path(shlex.split(command)[-1]).read_text()
    assert written.replace(" lcerank\n", " final\n") == (output_directory / "runs/final.trec").read_text()


def test_saved_threshold_accepts_only_relevant_documents(fit_result):
    reranker = lcerank.Reranker.load(fit_result[0] / "model")
    pairs = [("goat alpha", CORPUS[f"goat-{n}"]) for n in range(5)]

    is_accepted = reranker.probabilities(reranker.score(pairs)) >= reranker.policy.threshold

    assert reranker.calibrated
    assert is_accepted.tolist() == [f"goat-{n}" in SPLITS["test"]["goat.alpha"] for n in range(5)]


def test_fit_accepts_single_table_with_custom_column_names(run_cli, working_directory):
    rows = [f'{QUERIES[query]} fact,"{CORPUS[doc]} A fact."' for query, docs in SPLITS["train"].items() for doc in docs]
    Path("faq.csv").write_text("\n".join(["asked,said", *rows]))

    run_cli(f"fit faq.csv --query-column asked --text-column said -o out {QUICK_FLAGS} --retriever ql")

    assert read_report("out")["counts"]["documents"] == 35
    assert "the otter sleeps" in run_cli("ask out 'otter alpha'").stdout


def test_model_directory_contains_no_paths_or_corpus_text(fit_result):
    output_directory, _ = fit_result

    for path in (output_directory / "model").iterdir():
        assert str(output_directory.parent).encode() not in path.read_bytes()
        assert b"sleeps all night" not in path.read_bytes()
    assert f"base_model: {RERANKER}" in (output_directory / "model/README.md").read_text()


def test_overwrite_replaces_output_only_on_success(fit_result, run_cli, working_directory):
    shutil.copytree(fit_result[0], "out")
    original_report = read_report("out")

    assert "--overwrite" in run_cli(f"fit data -o out {QUICK_FLAGS}", 1).stderr
    assert "contains the input out/model" in run_cli("fit data -o out --model out/model --overwrite", 1).stderr
    assert (
        "diverged"
        in run_cli(f"fit data -o out {QUICK_FLAGS} --overwrite --learning-rate 1e30 --model {PLAIN_BERT}", 1).stderr
    )
    assert read_report("out") == original_report
    assert sorted(path.name for path in working_directory.iterdir()) == ["data", "out"]

    run_cli(f"fit data -o out {QUICK_FLAGS} --overwrite")
    assert read_report("out")["training"]["groups"] == 8


def test_fit_omits_base_run_for_model_without_head(run_cli, working_directory):
    files = "--corpus data/corpus.jsonl --queries data/queries.jsonl --qrels data/qrels/train.tsv"

    result = run_cli(f"fit {files} -o out --recipe paper --model {PLAIN_BERT} --max-groups 16 --no-shortcuts")

    assert "No dev or test split was given" in result.stderr
    assert "no trained head" in result.stdout
    assert not (working_directory / "out/runs/base.trec").exists()
    assert list(read_report("out")["comparison"]["runs"]) == ["first_stage", "tuned", "final"]


def test_fit_uses_run_files_as_first_stage(run_cli, indexed_directory):
    lines = run_cli("search index data/queries.jsonl -k 4").stdout.splitlines(keepends=True)
    (indexed_directory / "a.trec").write_text("".join(lines[:400]))
    (indexed_directory / "b.trec").write_text("".join(lines[400:-4]))

    result = run_cli(f"fit data -o out --run b.trec --run a.trec {QUICK_FLAGS}")

    assert "no results for 1 of 50 test queries, for example 'goat.omega'" in result.stderr
    input_run = lcerank.Run.read("b.trec").to_dict()
    written = lcerank.Run.read("out/runs/first_stage.trec").to_dict()
    assert len(written) == 49
    assert all(hits == input_run[query] for query, hits in written.items())


def test_demo_writes_reusable_dataset(run_cli, working_directory):
    result = run_cli("demo -o demo --max-groups 8 --max-eval-queries 5 --depth 10 --no-shortcuts")

    assert str(Path("demo/report.html")) in result.stdout
    assert len(lcerank.Corpus.read("demo/data")) == read_report("demo")["counts"]["documents"] > 3000
    assert len(lcerank.read_qrels("demo/runs/qrels.txt")) == 5


@pytest.mark.slow
def test_killed_fit_resumes_to_same_final_run(fit_result, run_cli, working_directory, spawn_cli):
    line = f"fit data -o out --model {RERANKER} --max-groups 200 --learning-rate 5e-4"
    process = spawn_cli(line)
    assert any("Evaluating the tuned model" in message for message in process.stderr)
    process.kill()
    process.wait()

    assert "Training had finished" in run_cli(line).stderr
    assert Path("out/runs/final.trec").read_text() == (fit_result[0] / "runs/final.trec").read_text()
    assert sorted(path.name for path in working_directory.iterdir()) == ["data", "out"]


def test_readme_example_runs(fit_result, working_directory):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    example = readme.split("```python\n")[1].split("```")[0]
    shutil.copytree(fit_result[0], "out/mine")

    stdout = subprocess.run([sys.executable, "-c", example], check=True, capture_output=True, text=True).stdout

    assert sorted(line.split()[0] for line in stdout.splitlines()) == ["0", "1"]
