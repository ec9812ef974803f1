"""The verdict text, the HTML report and the model card."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from key_paths import list_key_paths
from workflows.toy_collection import CORPUS, QUERIES, RERANKER, fit_toy_collection

from lcerank.data import Run
from lcerank.evaluation import compare
from lcerank.nn.hub import resolve_model_directory
from lcerank.reranking.policy import Policy

MARKUP = "<img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The report of a job on text that contains markup, with a local model and a first stage named by a URL."""
    directory = tmp_path_factory.mktemp("report")
    model = shutil.copytree(resolve_model_directory(RERANKER), directory / "secret-project")

    def search(text):
        return {f"{text.split()[0]}-{index}": 0 for index in range(5)}

    search.__name__ = "https://search.internal/<b>"
    corpus, queries = ({key: f"{text} {MARKUP}" for key, text in texts.items()} for texts in (CORPUS, QUERIES))
    settings = {"model": model, "teacher": model, "retriever": search, "max_eval_queries": 10, "shortcuts": True}
    return fit_toy_collection(directory / "out", corpus=corpus, queries=queries, **settings)


def replace_results(report, policy, model="tuned", **correct_counts):
    """Return `report` with runs that rank the positive first for `correct_counts` of 100 queries, else second."""
    qrels = {str(index): {"good": 1} for index in range(100)}
    runs = {
        name: Run.from_dict({str(index): {"good": 2 * (index < count), "bad": 1} for index in range(100)})
        for name, count in correct_counts.items()
    }
    model_alone_comparison = compare(qrels, {"first_stage": runs["first_stage"], "model_alone": runs[model]}, "nDCG@10")
    results = replace(report.test_results, comparison=compare(qrels, runs), model_alone=model_alone_comparison)
    selection = replace(report.selection, policy=policy, candidate=replace(report.selection.candidate, model=model))
    return replace(report, test_results=results, selection=selection)


@pytest.mark.parametrize(
    ("model", "counts", "headline"),
    [
        ("tuned", (10, 30, 50, 55), "Ship the tuned model"),
        ("base", (10, 50, 50, 55), "Ship the starting model, on the top 50, with no blend. The gain comes from rerank"),
        ("tuned", (50, 10, 50, 51), "No gain is shown over the first stage"),
        ("base", (50, 50, 50, 49), "No gain is shown over the first stage"),
        ("tuned", (90, 10, 50, 50), "No gain is shown over the first stage"),
        ("tuned", (10, 50, 51, 70), "Reranking helps, but no gain is shown from tuning"),
        ("tuned", (10, 50, 30, 70), "Reranking helps, but no gain is shown from tuning"),
        ("tuned", (10, 50, 70, 51), "Reranking helps, but no gain is shown from tuning"),
    ],
)
def test_verdict_claims_only_significant_gains(report, model, counts, headline):
    correct_counts = dict(zip(("first_stage", "base", "tuned", "final"), counts, strict=True))

    verdict = replace_results(report, Policy(50), model, **correct_counts).verdict

    assert verdict.startswith(headline)
    assert ("Ship" in verdict) == headline.startswith("Ship")


def test_verdict_gives_each_difference_with_its_interval(report):
    assert replace_results(report, Policy(50, 0.2), first_stage=10, base=50, tuned=50, final=51).verdict == (
        "Reranking helps, but no gain is shown from tuning. Dev selected the tuned model, on the top 50, blended with "
        "the first stage at 0.2. On 100 test queries it has nDCG@10 0.819: it is significantly better than the first "
        "stage (+0.151, 95% interval +0.115 to +0.188) and does not differ significantly from the starting model alone "
        "(+0.004, 95% interval -0.004 to +0.011)."
    )


def test_verdict_says_when_test_contradicts_dev(report):
    loss_verdict = replace_results(report, Policy(), first_stage=90, base=10, tuned=50, final=50).verdict
    gain_verdict = replace_results(
        report, Policy(blend=1, advised=False), first_stage=10, base=10, tuned=50, final=10
    ).verdict

    assert "is significantly worse than the first stage (-0.148" in loss_verdict
    assert "contradicts dev" in loss_verdict
    assert gain_verdict.startswith("No reranker helps")
    assert "contradicts dev" in gain_verdict


def test_report_advises_against_the_rerank_routes_when_the_model_alone_loses(report):
    report = replace_results(report, Policy(50, 0.6), first_stage=50, base=0, tuned=20, final=70)

    usage = report.to_json()["usage"]

    assert "rerank routes, no gain is shown: the model alone has 0.705, and the first stage 0.815" in report.verdict
    assert usage["model_alone"]["nDCG@10"] == pytest.approx(0.2 + 0.8 / math.log2(3))
    assert usage["model_alone"]["advice"].endswith("Do not call it this way.")
    assert usage["with_first_stage"]["nDCG@10"] == pytest.approx(0.7 + 0.3 / math.log2(3))
    assert usage["with_first_stage"]["advice"].endswith("You can call it this way.")


def test_report_json_has_the_released_keys_and_only_the_known_additions(report):
    released = json.loads((Path(__file__).parents[1] / "stored/1/fit/report.json").read_text())
    usage_keys = "callers", "depth", "blend", "nDCG@10", "gain.mean", "gain.low", "gain.high", "gain.p", "advice"
    table_keys = "source", "kind", "row_count", "roles", "unread_columns", "grade_counts", "example", "notes"
    # The stored sample has no calibration and no shortcuts, and predates five settings.
    threshold_keys, reliability_keys = ("threshold", "precision", "recall"), ("ece", "brier", "constant_brier")
    expected = list_key_paths(released) - {"calibration", "choice.calibration", "shortcuts"} | {
        *("choice.first_stage", "choice.calibration.slope", "choice.calibration.intercept", "inputs.skipped_files"),
        *(f"usage.{usage}.{key}" for usage in ("with_first_stage", "model_alone") for key in usage_keys),
        *(f"settings.{key}" for key in ("word_rate", "sampling", "pointwise_weight", "start_weight", "dropout")),
        *(f"inputs.tables.{key}" for key in table_keys),
        *(f"calibration.{texts}.{key}" for texts in ("dev", "test.cut") for key in threshold_keys),
        *(f"calibration.test.{texts}.{key}" for texts in ("all_candidates", "top_10") for key in reliability_keys),
        *(f"shortcuts.{key}" for key in ("dev_queries", "exact", "adaptive", "advice")),
        *(f"shortcuts.int8.{key}" for key in ("advised", "speed", "tau", "change")),
    }

    content = json.loads((report.model.parent / "report.json").read_text())

    assert list_key_paths(content, opaque_keys={"roles", "grade_counts", "example"}) == expected


def test_every_report_defines_its_run_names_and_the_p_value(report):
    card = ModelCard.load(report.model / "README.md")

    assert card.data.to_dict() == {"pipeline_tag": "text-ranking", "tags": ["lcerank", "cross-encoder", "reranker"]}
    for text in str(report), card.text, (report.model.parent / "report.html").read_text().replace("</b>", ""):
        for definition in (
            "base: reranked by",
            "tuned: reranked by",
            "final: the model",
            "p-value, from a paired t-test",
        ):
            assert definition in text


def test_model_directory_contains_no_path_url_or_corpus_text(report):
    for file in report.model.iterdir():
        for private_text in b"secret-project", b"search.internal", b"onerror", b"the otter":
            assert private_text not in file.read_bytes()


def test_html_report_escapes_markup_makes_no_requests_and_fits_mobile_viewport(report, page):
    file, requests = report.model.parent / "report.html", []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": 360, "height": 700})

    page.goto(file.as_uri())

    assert report.verdict == page.inner_text(".verdict")
    assert MARKUP in page.inner_text("details summary")
    assert MARKUP in page.inner_text("details blockquote")
    assert page.locator("img, script").count() == 0
    assert page.locator("figure svg").count() == 3
    assert requests == [file.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") == 360
