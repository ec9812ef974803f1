import html
import json
import re
import time
import warnings

import pytest
from models import compute_reference_scores
from workflows.toy_collection import CORPUS, QUERIES, RERANKER, SPLITS, fit_toy_collection

import lcerank
from lcerank.data import Dataset
from lcerank.errors import InputError
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.progress import format_duration
from lcerank.workflows.fit.budget import UnitCosts
from lcerank.workflows.fit.selection_rule import RerankingCandidate


class SubjectRetriever:
    """A custom retriever that records the query ids that it receives."""

    def __init__(self):
        self.searched_query_ids = []

    def search(self, queries, k=100):
        self.searched_query_ids += queries
        hits = {query: {f"{text.split()[0]}-{index}": -index for index in range(5)} for query, text in queries.items()}
        return lcerank.Run.from_dict(hits)


def test_fit_searches_each_used_query_once_with_custom_retriever(tmp_path):
    retriever = SubjectRetriever()

    report = fit_toy_collection(tmp_path / "out", retriever=retriever, max_eval_queries=7, max_groups=16)

    searched_by_split = {
        name: [query for query in retriever.searched_query_ids if query in qrels] for name, qrels in SPLITS.items()
    }
    assert {name: len(queries) for name, queries in searched_by_split.items()} == {"train": 64, "dev": 7, "test": 7}
    assert report.comparison.query_ids == searched_by_split["test"]
    assert report.model == tmp_path / "out" / "model"


def test_fit_raises_on_invalid_retriever_or_return_type(tmp_path):
    class ReturnsDict:
        def search(self, queries, k=100):
            return {}

    with pytest.raises(InputError, match=r"ReturnsDict.search returned a dict.*Run.from_dict"):
        fit_toy_collection(tmp_path / "out", retriever=ReturnsDict())
    with pytest.raises(InputError, match="no search"):
        fit_toy_collection(tmp_path / "out", retriever=42)
    assert not list(tmp_path.iterdir())


def test_test_labels_affect_metrics_but_not_model(tmp_path):
    corrupted_qrels = {query: {query.split(".")[0] + "-0": 1} for query in SPLITS["test"]}
    settings = {"max_groups": 200, "learning_rate": 5e-4, "shortcuts": True, "threads": 1, "max_eval_queries": None}

    report, corrupted_report = (
        fit_toy_collection(tmp_path / "a", **settings),
        fit_toy_collection(tmp_path / "b", test_qrels=corrupted_qrels, **settings),
    )

    assert report.training.best_step > 0
    assert report.comparison.means["tuned"] != corrupted_report.comparison.means["tuned"]
    assert report.policy == corrupted_report.policy
    for path in report.model.glob("*.safetensors"):
        assert path.read_bytes() == (corrupted_report.model / path.name).read_bytes()
    assert (tmp_path / "a/runs/final.trec").read_text() == (tmp_path / "b/runs/final.trec").read_text()


def test_base_and_tuned_models_use_recipe_fields_and_separator(tmp_path):
    corpus = [{"id": document_id, "text": document_id, "fact": text} for document_id, text in CORPUS.items()]
    settings = {"fields": ["fact", "text"], "separator": "token", "learning_rate": 1e-12, "precision": "fp32"}

    report = fit_toy_collection(
        tmp_path / "out", corpus=corpus, retriever=SubjectRetriever(), max_eval_queries=4, **settings
    )

    base, tuned = (lcerank.Run.read(tmp_path / f"out/runs/{name}.trec") for name in ("base", "tuned"))
    query_id, scores = next(iter(base.to_dict().items()))
    pairs = [(QUERIES[query_id], f"{CORPUS[document_id]} [SEP] {document_id}") for document_id in scores]
    assert list(scores.values()) == pytest.approx(compute_reference_scores(RERANKER, pairs).tolist(), abs=1e-3)
    assert base.scores == pytest.approx(tuned.scores, abs=1e-4)
    assert any("fields other than title and text" in remark for remark in report.remarks)


@pytest.mark.parametrize("command", ["fit", "check", "study", "train"])
def test_workflow_raises_on_field_missing_from_corpus(command, tmp_path):
    recipe = lcerank.Recipe(model=RERANKER, fields=["url", "title", "text"])
    inputs = {"corpus": CORPUS, "queries": QUERIES, "qrels": SPLITS["train"], "recipe": recipe}
    groups = lcerank.mine(build_perfect_run(), SPLITS["train"], lcerank.Corpus.read(CORPUS), QUERIES)
    calls = {
        "fit": lambda: lcerank.fit(output=tmp_path / "out", **inputs),
        "check": lambda: lcerank.check(**inputs),
        "study": lambda: lcerank.study(output=tmp_path / "out", **inputs),
        "train": lambda: lcerank.train(groups, tmp_path / "out", recipe),
    }

    with pytest.raises(InputError, match="corpus lacks 'url', 'title' from --fields; available fields: text"):
        calls[command]()


def test_shortcuts_are_fitted_at_the_selected_depth(tmp_path, monkeypatch):
    depths = []
    monkeypatch.setattr(
        "lcerank.workflows.fit.model_selection.select_candidate", lambda _: RerankingCandidate("base", 10, 0.2)
    )
    monkeypatch.setattr("lcerank.workflows.fit.job.fit_shortcuts", lambda *args, **_: depths.append(args[3].depth))

    def search(text):
        return dict.fromkeys([*list(CORPUS)[:15], *(f"{text.split()[0]}-{index}" for index in range(5))], 1.0)

    report = fit_toy_collection(tmp_path / "out", retriever=search, max_eval_queries=3, shortcuts=True)

    assert (report.selection.candidate.depth, report.policy.depth, depths) == (20, 10, [10])


def test_output_directory_named_like_the_models_publisher_does_not_hide_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cross-encoder/run0").mkdir(parents=True)

    report = fit_toy_collection("cross-encoder/run1", max_eval_queries=2, max_groups=4)

    assert (report.model / "model.safetensors").is_file()


def test_skipped_files_are_listed_in_the_reports_and_not_in_the_model(tmp_path):
    (corpus_directory := tmp_path / "corpus").mkdir()
    lines = (json.dumps({"_id": document_id, "text": text}) for document_id, text in CORPUS.items())
    (corpus_directory / "part-0.jsonl").write_text("\n".join(lines))
    skipped_files = [f"<b>scan-{index:02}.pdf" for index in range(20)]
    for name in skipped_files:
        (corpus_directory / name).write_bytes(b"%PDF")

    report = fit_toy_collection(tmp_path / "out", corpus=corpus_directory, max_eval_queries=2, max_groups=4)

    inputs = json.loads((tmp_path / "out/report.json").read_text())["inputs"]
    page = (tmp_path / "out/report.html").read_text()
    assert inputs["skipped_files"] == skipped_files
    assert all(html.escape(name) in page for name in skipped_files)
    assert [table["row_count"] for table in inputs["tables"] if table["roles"].get("id") == "_id"] == [250]
    assert "Read 250 rows" in page
    assert not any(b"scan-0" in path.read_bytes() or b"part-0" in path.read_bytes() for path in report.model.iterdir())


def test_fit_suggests_name_for_unknown_setting(tmp_path):
    with pytest.raises(InputError, match="did you mean max_groups"):
        fit_toy_collection(tmp_path / "out", max_group=3)


def test_every_public_name_loads():
    assert [getattr(lcerank, name).__name__ for name in lcerank.__all__] == lcerank.__all__
    assert not hasattr(lcerank, "serve_coffee")


def test_report_records_tuned_first_stage_parameters(tmp_path):
    fit_toy_collection(tmp_path / "out", retriever="bm25-tuned", language="de", max_eval_queries=2, max_groups=4)

    settings = json.loads((tmp_path / "out" / "report.json").read_text())["settings"]
    assert (
        lcerank.Reranker.load(tmp_path / "out/model").policy.first_stage
        == lcerank.open_index(tmp_path / "out/index")[0].tag
    )
    assert re.fullmatch(r"bm25-tuned \(k1=[\d.]+, b=[\d.]+, language=de\)", settings["first_stage"])


def build_perfect_run():
    """Return a run that ranks the positive first for every query."""
    labels = SPLITS["train"] | SPLITS["dev"] | SPLITS["test"]
    subjects = {query: [f"{QUERIES[query].split()[0]}-{index}" for index in range(5)] for query in labels}
    hits = {
        query: {doc: labels[query].get(doc, 0) + index / 10 for index, doc in enumerate(subjects[query])}
        for query in labels
    }
    return lcerank.Run.from_dict(hits)


def rerank_saved_run(output_directory, runs_directory="runs"):
    run, corpus = (
        lcerank.Run.read(output_directory / runs_directory / "first_stage.trec"),
        lcerank.Corpus.read(output_directory / "index/corpus"),
    )
    reranked_run = lcerank.Reranker.load(output_directory / "model").rerank(
        run, corpus, lcerank.read_queries(output_directory / "runs/queries.jsonl")
    )
    reranked_run.write(output_directory.parent / "again.trec", tag="final")
    return (output_directory.parent / "again.trec").read_text()


def test_fit_reports_no_gain_and_model_warns_with_perfect_first_stage(tmp_path):
    report = fit_toy_collection(tmp_path / "out", run=build_perfect_run(), max_eval_queries=100)

    assert str(report).startswith("No reranker helps")
    assert report.comparison.means["final"] == report.comparison.means["first_stage"]
    assert "(not advised)" in (report.model / "README.md").read_text()
    with pytest.warns(UserWarning, match="is not advised"):
        assert rerank_saved_run(tmp_path / "out") == (tmp_path / "out/runs/final.trec").read_text()


def test_diverged_training_selects_starting_weights(tmp_path):
    report = fit_toy_collection(tmp_path / "out", learning_rate=1e30)

    assert "Training diverged" in str(report)
    assert report.selection.candidate.model == "base"
    assert load_checkpoint(report.model).fingerprint == load_checkpoint(RERANKER).fingerprint


def test_fit_selects_windows_when_positives_match_after_first_window(tmp_path):
    preamble = "This page is one of many in a large and general work of reference. " * 2
    corpus = {doc: preamble + text for doc, text in CORPUS.items()}
    queries = {doc: text.partition(" the ")[2] for doc, text in CORPUS.items()}
    uninformative_run = {doc: {f"{doc[:-1]}{index}": -index for index in range(5)} for doc in corpus}
    labels = {"qrels": {doc: {doc: 1} for doc in corpus}, "dev_qrels": None, "test_qrels": None}

    report = fit_toy_collection(
        tmp_path / "out",
        corpus=corpus,
        queries=queries,
        run=lcerank.Run.from_dict(uninformative_run),
        max_length=32,
        **labels,
    )

    assert "in windows" in report.verdict
    assert report.comparison.means["final"]["nDCG@10"].mean > 0.95 > report.comparison.means["base"]["nDCG@10"].mean
    assert rerank_saved_run(tmp_path / "out") == (tmp_path / "out/runs/final.trec").read_text()


def test_fit_reranks_chunks_and_evaluates_parent_documents(tmp_path):
    chunks = [
        {"id": f"{doc}#{index}", "parent": doc, "text": text if index else f"About the {doc[:-2]}."}
        for doc, text in CORPUS.items()
        for index in range(2)
    ]

    report = fit_toy_collection(output_directory := tmp_path / "out", corpus=chunks)

    qrels, final = (
        lcerank.read_qrels(output_directory / "runs/qrels.txt"),
        lcerank.Run.read(output_directory / "runs/final.trec"),
    )
    assert lcerank.evaluate(qrels, final).mean["nDCG@10"] == report.comparison.means["final"]["nDCG@10"].mean > 0.4
    with warnings.catch_warnings(action="ignore"):
        assert (
            rerank_saved_run(output_directory, "runs/chunks")
            == (output_directory / "runs/chunks/final.trec").read_text()
        )


def test_generated_labels_are_flagged_and_claim_no_significance(tmp_path):
    no_labels = dict.fromkeys(("qrels", "dev_qrels", "test_qrels"))
    queries = {doc: text.partition(" the ")[2] for doc, text in list(CORPUS.items())[:40]}

    report = fit_toy_collection(tmp_path / "out", queries=queries, teacher=RERANKER, depth=5, **no_labels)

    assert report.verdict.startswith("The labels are model-made, so no gain is proven.")
    assert "significantly" not in str(report)  # Every comparison of two systems has this word.
    assert not lcerank.Reranker.load(report.model).calibrated
    assert set(lcerank.read_qrels(tmp_path / "out/labels/qrels.txt")) <= set(queries)
    assert not [finding for finding in report.diagnostics if finding.remedy.startswith("Label more")]
    assert Dataset.read(tmp_path / "out/labels", corpus=CORPUS).has_generated_labels
    with_real_test = {"queries": queries | QUERIES, "test_qrels": SPLITS["test"]}
    assert not Dataset.read(tmp_path / "out/labels", corpus=CORPUS, **with_real_test).has_generated_labels


def test_unit_costs_affect_time_estimate_but_not_results(tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr("lcerank.workflows.fit.preparation.log_message", messages.append)
    fit_toy_collection(tmp_path / "a", max_eval_queries=None)
    monkeypatch.setattr("lcerank.workflows.fit.preparation.UnitCosts", lambda *_: UnitCosts(1e3, 1e3))

    fit_toy_collection(tmp_path / "b", max_eval_queries=None)

    fast_estimate, slow_estimate = (message for message in messages if message.startswith("This will take"))
    # Two models score five candidates for each query, and the final run counts as a third of a pass.
    expected = f"{format_duration(50 * (2 + 1 / 3) * 5 * 1e3)} to test on 50 of 50 queries"
    assert expected in slow_estimate
    assert expected not in fast_estimate
    for name in "runs/final.trec", "model/lcerank.json":
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()


@pytest.mark.slow
def test_time_budget_bounds_elapsed_time_of_large_job(tmp_path):
    start_time = time.monotonic()

    report = fit_toy_collection(tmp_path / "out", max_groups=10**6, max_eval_queries=None, time_budget="40s")

    assert 25 < time.monotonic() - start_time < 50
    assert report.training.groups > 8


def test_insufficient_time_budget_runs_minimum_job_with_note(tmp_path):
    report = fit_toy_collection(
        tmp_path / "out", max_groups=10**6, max_eval_queries=None, time_budget=0.01, shortcuts=True
    )

    assert any("leaves no time to train" in note for note in report.notes)
    assert (report.training.steps, len(report.comparison.query_ids), report.shortcuts) == (1, 10, None)


@pytest.mark.slow
def test_tensorboard_directory_receives_loss_and_must_be_outside_output(tmp_path):
    with pytest.raises(InputError, match="Use a sibling directory"):
        fit_toy_collection(tmp_path / "out", tensorboard=tmp_path / "out/logs")
    pytest.importorskip("tensorboard")

    fit_toy_collection(tmp_path / "out", tensorboard=tmp_path / "logs")

    assert any(b"train/loss" in file.read_bytes() for file in (tmp_path / "logs").rglob("events.*"))
