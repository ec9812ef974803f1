import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import pytrec_eval
from key_paths import list_key_paths
from models import save_random_model
from workflows.toy_collection import CORPUS, QUERIES, SPLITS, write_toy_collection

import lcerank
from lcerank.cli import main
from lcerank.data import Corpus, Run
from lcerank.errors import InputError
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.nn.saving import save_model
from lcerank.workflows.study import store

SMALL_SETTINGS = {"max_groups": 4, "max_eval_queries": 12, "depth": 4, "threads": 1, "group_size": 4}


def longest_first(query):
    """A first stage that shares some candidates with BM25."""
    subject = query.split()[0]
    return {
        document_id: len(text)
        for document_id, text in CORPUS.items()
        if subject in text or document_id.startswith("otter")
    }


@pytest.fixture(scope="module")
def study_arguments(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    return {
        "data": write_toy_collection(directory / "data"),
        "model": save_random_model(directory / "small", num_hidden_layers=1),
        "larger_model": save_random_model(directory / "larger", num_hidden_layers=2),
        "retriever": [longest_first, "bm25"],
        "group_sizes": [2, 4],
        "seeds": 1,
        **SMALL_SETTINGS,
    }


def record_calls(patch):
    """Record each training with its groups, and each pair that each model scores."""
    recorded = SimpleNamespace(trained={}, training_count=0, scored=Counter())
    train, logits = store.train, store.Reranker.logits

    def record_train(groups, output, recipe, **options):
        recorded.trained[output.name] = groups
        recorded.training_count += 1
        return train(groups, output, recipe, **options)

    def record_logits(reranker, run, *arguments, **options):
        recorded.scored.update((reranker.name, query, doc) for query, docs in run.to_dict().items() for doc in docs)
        return logits(reranker, run, *arguments, **options)

    patch.setattr(store, "train", record_train)
    patch.setattr(store.Reranker, "logits", record_logits)
    return recorded


@pytest.fixture(scope="module")
def completed(study_arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("whole") / "out"
    with pytest.MonkeyPatch.context() as patch:
        recorded = record_calls(patch)
        return SimpleNamespace(
            study=lcerank.study(output=directory, **study_arguments), directory=directory, recorded=recorded
        )


@pytest.fixture
def output_copy(completed, tmp_path):
    return shutil.copytree(completed.directory, tmp_path / "out")


def test_compared_models_share_one_input_format(study_arguments, tmp_path):
    checkpoint = load_checkpoint(study_arguments["larger_model"]).with_input_format(
        max_length=16, fields=("text",), separator="token"
    )
    save_model(checkpoint, tmp_path / "larger", overwrite=False)
    settings = study_arguments | {"larger_model": tmp_path / "larger", "retriever": "bm25", "experiment": "model-size"}

    study = lcerank.study(output=tmp_path / "out", **settings)

    layouts = [load_checkpoint(tmp_path / "out" / model["folder"]).input_format for model in study.models]
    assert layouts == [load_checkpoint(study_arguments["model"]).input_format] * 3


def test_report_contains_every_claim_in_each_format(completed):
    report = json.loads((completed.directory / "report.json").read_text())

    assert report["finished"]
    assert list(report["tables"]) == ["losses", "transfer", "group-size", "negatives", "model-size", "ensemble"]
    assert [bool(claim["findings"]) for claim in report["claims"]] == [True] * 6
    formatted_mean = f"{report['tables']['losses']['rows'][-1]['values']['nDCG@10']['mean']:.3f} ["
    assert formatted_mean in (completed.directory / "report.md").read_text()
    assert formatted_mean in (completed.directory / "report.html").read_text()


def test_report_and_score_manifests_have_the_released_keys(completed):
    released = Path(__file__).parents[2] / "stored/1/finished-study/study"
    report, released_report = (
        json.loads((path / "report.json").read_text()) for path in (completed.directory, released)
    )
    record, released_record = (
        json.loads(next(path.glob("scores/*/lcerank.json")).read_text())["record"]
        for path in (completed.directory, released)
    )
    # The sample has one experiment.
    report |= {"tables": {"losses": report["tables"]["losses"]}, "claims": report["claims"][:1]}
    released_report["claims"] = released_report["claims"][:1]

    assert list_key_paths(report) == list_key_paths(released_report)
    assert list_key_paths(record) == list_key_paths(released_record)


def test_study_trains_each_model_and_scores_each_pair_once(completed):
    # Two losses behind two first stages, groups of 2, random negatives, the larger model, and two more seeds.
    assert completed.recorded.training_count == len(completed.study.models) == 9
    assert set(completed.recorded.scored.values()) == {1}
    per_model = Counter(model for model, _, _ in completed.recorded.scored)
    assert min(per_model.values()) == 12 * 4 < max(per_model.values()) < 2 * 12 * 4


def test_transfer_table_matches_independent_reranking(completed):
    qrels = lcerank.read_qrels(completed.directory / "runs/qrels.txt")
    evaluator = pytrec_eval.RelevanceEvaluator(qrels, {"recip_rank", "ndcg_cut.10"})
    model_directories = {(model["loss"], model["negatives"]): model["folder"] for model in completed.study.models[:4]}

    for row in completed.study.tables["transfer"].rows:
        reranker = lcerank.Reranker.load(
            completed.directory / model_directories[row.labels["loss"], row.labels["trained_behind"]]
        )
        candidates = Run.read(completed.directory / f"runs/{row.labels['tested_behind']}.trec")
        run = reranker.rerank(candidates, Corpus.from_documents(CORPUS), QUERIES, depth=4)
        values = evaluator.evaluate(run.to_dict()).values()
        assert row.values["MRR@100"].mean == pytest.approx(np.mean([value["recip_rank"] for value in values]))
        assert row.values["nDCG@10"].mean == pytest.approx(np.mean([value["ndcg_cut_10"] for value in values]))


def test_ensemble_run_matches_loaded_ensemble(completed):
    members = [
        completed.directory / model["folder"]
        for model in completed.study.models
        if model["folder"].startswith("models/lce-bm25-group4")
    ]
    candidates = Run.read(completed.directory / "runs/bm25.trec")

    expected = lcerank.Reranker.load(members).rerank(candidates, Corpus.from_documents(CORPUS), QUERIES, depth=4)

    assert len(members) == 3
    actual = Run.read(completed.directory / "runs/ensemble.bm25.trec").to_dict()
    assert actual == {query: pytest.approx(scores, abs=1e-3) for query, scores in expected.to_dict().items()}


def test_random_and_localized_groups_differ_only_in_negatives(completed):
    random, localized = (
        next(groups for name, groups in completed.recorded.trained.items() if name.startswith(f"lce-{source}-"))
        for source in ("random", "bm25")
    )

    def compute_subject_match_rate(groups):
        pools = zip(groups.queries, groups.negatives, strict=True)
        return np.mean([query.split()[0] in text for query, pool in pools for text in groups.corpus.get_texts(pool)])

    assert random.query_ids == localized.query_ids
    assert set(random.query_ids) <= set(SPLITS["train"])
    assert np.array_equal(random.positives.rows, localized.positives.rows)
    assert compute_subject_match_rate(random) < 0.2 and compute_subject_match_rate(localized) == 1


def test_rerun_reuses_all_results_and_writes_same_report(completed, study_arguments, output_copy, monkeypatch):
    recorded = record_calls(monkeypatch)

    lcerank.study(output=output_copy, **study_arguments)

    assert not recorded.training_count and not recorded.scored
    assert (output_copy / "report.json").read_text() == (completed.directory / "report.json").read_text()


def test_extended_study_computes_only_new_models_and_pairs(completed, study_arguments, output_copy, monkeypatch):
    recorded = record_calls(monkeypatch)

    overrides = {"experiment": "losses", "retriever": "ql,bm25", "seeds": 2, "max_eval_queries": 13}
    lcerank.study(output=output_copy, **study_arguments | overrides)

    new_models = [f"{loss}-ql-group4-seed{seed}" for loss in ("lce", "pointwise") for seed in (0, 1)]
    assert {name[:-13] for name in recorded.trained} == {*new_models, "pointwise-bm25-group4-seed1"}
    assert sum("lce-bm25" in model for model, _, _ in recorded.scored) == 2 * 4


def test_interrupted_study_prints_estimate_first_and_resumes_to_same_result(
    completed, study_arguments, tmp_path, monkeypatch, capsys
):
    arguments = study_arguments | {"experiment": "negatives", "output": tmp_path / "out"}
    recorded = record_calls(monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store.Reranker, "logits", Mock(side_effect=KeyboardInterrupt))
        lcerank.study(**arguments)
    stderr = capsys.readouterr().err

    study = lcerank.study(**arguments)

    assert stderr.index("This will take about") < stderr.index("have training groups")
    assert "2 models, of which 1 are trained already" in capsys.readouterr().err
    assert recorded.training_count == 2
    assert study.tables["negatives"] == completed.study.tables["negatives"]


def test_changed_settings_require_overwrite_and_reuse_no_models(completed, study_arguments, output_copy, monkeypatch):
    changed_arguments = study_arguments | {"experiment": "negatives", "learning_rate": 1e-3, "output": output_copy}
    (output_copy / "notes.txt").write_text("notes")
    recorded = record_calls(monkeypatch)

    with pytest.raises(InputError, match=r"other data or settings.*--overwrite"):
        lcerank.study(**changed_arguments)
    lcerank.study(**changed_arguments, overwrite=True)

    assert recorded.training_count == 2
    assert (output_copy / "notes.txt").exists() and all(
        (output_copy / model["folder"]).exists() for model in completed.study.models
    )


def test_changed_retriever_with_same_name_is_not_reused(study_arguments, output_copy, monkeypatch):
    recorded = record_calls(monkeypatch)
    changed = {
        "longest_first": lambda query: {document_id: -score for document_id, score in longest_first(query).items()}
    }

    lcerank.study(output=output_copy, **study_arguments | {"experiment": "losses", "retriever": changed})

    assert recorded.training_count == 2


def test_study_reports_diverged_model_and_continues(study_arguments, tmp_path):
    study = lcerank.study(
        output=tmp_path / "out", **study_arguments | {"experiment": "group-size", "learning_rate": 1e30}
    )

    assert [model["folder"] for model in study.models] == [None, None]
    assert sum("Training failed" in note for note in study.notes) == 2
    assert {(row.values["separation"].mean, row.values["spread"].mean) for row in study.tables["group-size"].rows} == {
        (0.5, 0)
    }


def test_study_command_reuses_models_for_dev_split(study_arguments, output_copy, monkeypatch, capsys):
    recorded = record_calls(monkeypatch)
    flags = [f"--{name.replace('_', '-')}={study_arguments[name]}" for name in (*SMALL_SETTINGS, "model", "seeds")]

    status = main(
        [
            "study",
            str(study_arguments["data"]),
            "-o",
            str(output_copy),
            "--retriever=bm25",
            "--experiment=losses",
            "--split=dev",
            *flags,
        ]
    )

    assert status == 0 and not recorded.training_count
    assert "LCE − pointwise, behind bm25" in capsys.readouterr().out
    assert set(lcerank.read_qrels(output_copy / "runs/qrels.txt")) < set(SPLITS["dev"])


def test_dry_run_prints_estimate_and_writes_nothing(study_arguments, tmp_path, capsys):
    lcerank.study(
        output=tmp_path / "out",
        dry_run=True,
        **study_arguments | {"experiment": "losses", "retriever": None, "seeds": 3},
    )

    assert "It needs 24 models" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("invalid_options", "message"),
    [
        ({"experiment": "loses"}, "Unknown experiment 'loses'; available experiments: losses"),
        ({"experiment": "transfer", "retriever": "bm25"}, "two first stages or more"),
        ({"retriever": "bm25,bm25"}, "'bm25' is already in use"),
        ({"retriever": "bm52"}, "Unknown retriever 'bm52'"),
        ({"retriever": "bm25", "mu": 100}, "has the setting mu"),
        ({"group_sizes": [8, 8]}, "two or more distinct integers"),
        ({"seeds": 0}, "number of seeds"),
        ({"split": "train"}, "must be dev or test"),
    ],
)
def test_study_raises_on_invalid_option_before_writing(study_arguments, tmp_path, invalid_options, message):
    with pytest.raises(InputError, match=message):
        lcerank.study(output=tmp_path / "out", **study_arguments | invalid_options)

    assert not list(tmp_path.iterdir())


def test_study_raises_when_larger_model_is_not_larger(study_arguments, tmp_path):
    with pytest.raises(InputError, match="deeper or wider than the starting model"):
        lcerank.study(output=tmp_path / "out", **study_arguments | {"larger_model": study_arguments["model"]})


def test_study_refuses_to_overwrite_user_directory(study_arguments, tmp_path):
    (tmp_path / "report.md").write_text("mine")

    with pytest.raises(InputError, match="did not write"):
        lcerank.study(output=tmp_path, overwrite=True, **study_arguments)
