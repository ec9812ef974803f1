"""The output directory of `fit`."""

import json
import shutil
from pathlib import Path

from lcerank.data import Dataset, Qrels, Queries, Run, write_qrels
from lcerank.data.inputs import MODEL_MADE
from lcerank.storage.artifacts import update_manifest, write_artifact
from lcerank.workflows.first_stage import FirstStage
from lcerank.workflows.fit.context import ARTIFACT_KIND, FORMAT_VERSION, FitContext
from lcerank.workflows.fit.html_report import render_html_report
from lcerank.workflows.fit.model_card import render_model_card
from lcerank.workflows.fit.report import Report
from lcerank.workflows.fit.selection_rule import FIRST_STAGE

_MODEL_MADE_NOTICE = (
    "A model made these labels, so lcerank claims no gain on them. Once people have checked them, move them away.\n"
)


def write_output(
    report: Report,
    model_directory: Path,
    runs: dict[str, Run],
    dataset: Dataset,
    first_stage: FirstStage,
    context: FitContext,
    data_directory: Path | None,
) -> None:
    with write_artifact(context.output_directory, ARTIFACT_KIND, FORMAT_VERSION, {}, context.overwrite) as directory:
        first_stage.save(directory / "index")
        shutil.copytree(model_directory, directory / "model")
        card = render_model_card(report, first_stage.name if first_stage.is_builtin else "a custom retriever")
        update_manifest(directory / "model", {"policy": report.policy.to_json()}, {"README.md": card})
        # Labels are on whole documents and `rerank` takes chunks, so a chunked corpus gets each run in both forms.
        for name, run in runs.items():
            tag = first_stage.tag if name == FIRST_STAGE else name
            run.by_document(dataset.corpus).write(directory / "runs" / f"{name}.trec", tag=tag)
            if dataset.corpus.is_chunked:
                run.write(directory / "runs" / "chunks" / f"{name}.trec", tag=tag)
        test_qrels = {query_id: dataset.test[query_id] for query_id in runs[FIRST_STAGE].query_ids}
        _write_labels(test_qrels, dataset.queries, report.model_made, directory / "runs")
        if report.model_made:
            _write_labels(dataset.train | dataset.dev | dataset.test, dataset.queries, True, directory / "labels")
        if data_directory:
            shutil.copytree(data_directory, directory / data_directory.name)
        (directory / "report.json").write_text(json.dumps(report.to_json(), indent=2) + "\n", encoding="utf-8")
        (directory / "report.html").write_text(render_html_report(report), encoding="utf-8", errors="replace")


def _write_labels(qrels: Qrels, queries: Queries, is_generated: bool, directory: Path) -> None:
    write_qrels(qrels, directory / "qrels.txt")
    lines = (json.dumps({"_id": query_id, "text": queries[query_id]}) + "\n" for query_id in qrels)
    (directory / "queries.jsonl").write_text("".join(lines), encoding="utf-8")
    if is_generated:
        (directory / MODEL_MADE).write_text(_MODEL_MADE_NOTICE, encoding="utf-8")
