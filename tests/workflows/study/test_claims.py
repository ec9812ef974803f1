"""The claim verdicts and the report, on synthetic rankings with known differences."""

import numpy as np
import pytest

from lcerank.config.recipe import Recipe
from lcerank.data import Corpus, Run
from lcerank.workflows.study.claims import evaluate_claims
from lcerank.workflows.study.collapse import measure_collapse
from lcerank.workflows.study.design import EXPERIMENTS, StudyDesign
from lcerank.workflows.study.report import Study
from lcerank.workflows.study.results import StudyResults
from lcerank.workflows.study.tables import build_tables

CORPUS = Corpus.from_documents({f"d{i}": "text" for i in range(4)})
QRELS = {f"q{i}": {"d0": 1} for i in range(200)}
STRONG, WEAK = "<img src=x onerror=alert(1)>|$a_$", "weak"
DESIGN = StudyDesign(Recipe(model="small"), EXPERIMENTS, (STRONG, WEAK), (0, 1), larger_model="large")


def simulate_paper_accuracy(system):
    """Return the fraction of queries for which `system` ranks the positive first. Otherwise it is second."""
    if len(system.trials) != 1:
        return 0.95 if system.trials else {WEAK: 0.1, STRONG: 0.2}[system.first_stage]
    (trial,) = system.trials
    is_lce = trial.loss == "lce"
    mismatch = (trial.negatives != system.first_stage) * (0.1 if is_lce else 0.3)
    gain = is_lce * {WEAK: 0.2, STRONG: 0.4}[system.first_stage]
    return 0.4 + gain - mismatch - 0.05 * (8 - trial.group_size) + 0.1 * (trial.model == "large")


def build_results(get_accuracy, design=DESIGN):
    def build_run(system):
        correct_count = round(get_accuracy(system) * len(QRELS))
        return Run.from_dict(
            {query_id: {"d0": 4 if i < correct_count else 2.5, "d1": 3, "d2": 2} for i, query_id in enumerate(QRELS)}
        )

    results = StudyResults(design, QRELS, CORPUS, build_run)
    results.seeds = {experiment: list(design.seeds) for experiment in design.experiments}
    return results


def test_claims_hold_with_simulated_differences():
    claims = evaluate_claims(build_results(simulate_paper_accuracy))

    assert [claim.verdict for claim in claims] == ["holds"] * 6
    # Moving a positive from second to first gains half a point of MRR, or one of its two pairs in separation.
    differences_by_claim = [
        [2 * next(iter(result.differences.values())).mean for result in claim.results] for claim in claims
    ]
    expected = [[0.4, 0.2, 0.3], [0.2], [0.3, 0.1, 0.2, 0.1], [0.3, 0.3], [0.1], [0.35]]
    assert differences_by_claim == [pytest.approx(differences) for differences in expected]


def test_claims_are_contradicted_by_inverted_results():
    claims = evaluate_claims(
        build_results(
            lambda system: 1 - simulate_paper_accuracy(system) if system.trials else simulate_paper_accuracy(system)
        )
    )

    assert [claim.verdict for claim in claims] == ["contradicted"] * 6


def test_claims_are_within_noise_for_equal_systems():
    assert [claim.verdict for claim in evaluate_claims(build_results(lambda _: 0.5))] == ["within noise"] * 6


def test_claim_is_within_noise_when_only_one_seed_gains():
    def get_accuracy(system):
        return 0.9 if [(trial.loss, trial.seed) for trial in system.trials] == [("lce", 0)] else 0.3

    assert evaluate_claims(build_results(get_accuracy))[0].verdict == "within noise"


def test_claim_is_not_tested_without_its_experiment():
    design = StudyDesign(Recipe(model="small"), ("losses",), (WEAK,), (0,))

    assert [claim.verdict for claim in evaluate_claims(build_results(simulate_paper_accuracy, design))] == ["holds"] + [
        "not tested"
    ] * 5


def test_design_schedules_all_loss_seeds_first():
    assert DESIGN.list_rounds()[:2] == [("losses", 0), ("losses", 1)]


def test_separation_counts_only_top_first_stage_negatives():
    candidates = Run.from_dict({"q": {f"d{i}": -i for i in range(14)}, "unanswered": {"d1": 1}})
    # Of the ten hard negatives two are above the positive and one ties. Three easy negatives are also above it.
    scores = {"d0": 5, "d1": 6, "d2": 6, "d3": 5} | {f"d{i}": 0 if i < 11 else 9 for i in range(4, 14)}
    reranked = Run.from_dict({"q": scores, "unanswered": {"d1": 1}})

    metrics = measure_collapse({"q": {"d0": 1}, "unanswered": {"d0": 1}}, candidates, reranked, 1)

    assert metrics["separation"] == pytest.approx([0.75])
    assert metrics["spread"] == pytest.approx([np.std([5, 6, 6, 5] + [0] * 7)])


def test_html_report_escapes_names_and_fits_mobile_viewport(page, tmp_path):
    results = build_results(simulate_paper_accuracy)
    settings = {"max_groups": 8, "depth": 3, "queries": 200, "split": "test", "model": "small"}
    Study(settings, evaluate_claims(results), build_tables(results), [], ["<b>a note</b>"], finished=False).write(
        tmp_path
    )

    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((tmp_path / "report.html").as_uri())

    assert page.locator("img, b").count() == 0
    assert page.get_by_role("cell", name=f"LCE − pointwise, behind {STRONG}").count() == 1
    assert page.locator("svg").count() == 5
    assert page.locator("svg text", has_text=STRONG).count() == 5
    assert "unfinished" in page.inner_text(".panel")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert r"\<img src=x onerror=alert(1)>\|\$a\_\$" in (tmp_path / "report.md").read_text(encoding="utf-8")
