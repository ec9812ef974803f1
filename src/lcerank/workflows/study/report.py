"""The report of a study, as JSON, HTML, Markdown and plain text."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lcerank.evaluation import Estimate
from lcerank.progress import format_duration
from lcerank.storage.artifacts import replace_files, write_artifact
from lcerank.version import __version__
from lcerank.workflows import pages
from lcerank.workflows.study.claims import Claim
from lcerank.workflows.study.results import MEASURES
from lcerank.workflows.study.seeds import SeededEstimate
from lcerank.workflows.study.tables import ResultTable

VERSION = 1

_METHOD = (
    "Each value is a mean over queries and seeds, with a 95% confidence interval that covers the variance of both. "
    f"p is the p-value of a paired test of {MEASURES[0]}, Holm-corrected within the claim; * marks a statistically "
    "significant difference (p < 0.05). The loss none is the baseline: the first stage without reranking."
)


class TextTable(NamedTuple):
    """A table as text. The first `label_count` columns are labels, and the rest are numeric."""

    header: list[str]
    rows: list[list[str]]
    label_count: int


@dataclass(frozen=True)
class Study:
    """`tables` is keyed by experiment. `models` lists each trained model with its directory and its cost."""

    settings: dict[str, Any]
    claims: list[Claim]
    tables: dict[str, ResultTable]
    models: list[dict[str, Any]]
    notes: list[str]
    finished: bool

    def to_json(self) -> dict[str, Any]:
        """Return the content of report.json. Released keys never change."""
        return {
            "version": VERSION,
            "lcerank": __version__,
            "settings": self.settings,
            "claims": list(map(_serialize_claim, self.claims)),
            "tables": {name: _serialize_table(table) for name, table in self.tables.items()},
            "models": self.models,
            "notes": self.notes,
            "finished": self.finished,
        }

    @property
    def summary(self) -> str:
        settings = self.settings
        seconds = sum(model["seconds"]["training"] + model["seconds"]["scoring"] for model in self.models)
        return (
            f"{len(self.models):,} models, each trained on {settings['max_groups']:,} groups, reranked the top "
            f"{settings['depth']:,} for {settings['queries']:,} {settings['split']} queries. The starting model was "
            f"{settings['model']}. Training and scoring took {format_duration(seconds)}."
            + ("" if self.finished else " The study is unfinished: the same command resumes it.")
        )

    def write(self, directory: Path) -> None:
        """Write `report.json`, `report.html`, `report.md` and the plots that it links to `directory`."""
        from lcerank.workflows.study.plots import plot_tables

        figures = plot_tables(self.tables)
        file_names = {name: [f"{name}-{i}.svg" for i, _ in enumerate(plots, 1)] for name, plots in figures.items()}
        with write_artifact(directory / "plots", "plots", VERSION, {}, overwrite=True) as staging_directory:
            for name, plots in figures.items():
                for file_name, figure in zip(file_names[name], plots, strict=True):
                    figure.savefig(staging_directory / file_name, bbox_inches="tight")
        formatters = {"tabulate_claim": _tabulate_claim, "tabulate_results": _tabulate_results}
        context = {"study": self, "method": _METHOD, "figures": figures, "render_svg": pages.render_svg}
        texts = {
            "report.json": json.dumps(self.to_json(), indent=2) + "\n",
            "report.md": self._render_markdown(file_names),
            "report.html": pages.render_template("study.html", **context, **formatters),
        }
        replace_files(directory, texts)

    def _render_markdown(self, plots: dict[str, list[str]]) -> str:
        parts = ["# Study of LCE", _escape_markdown(self.summary), _escape_markdown(_METHOD), "## The paper's claims"]
        for number, claim in enumerate(self.claims, 1):
            parts.append(f"### {number}. {claim.statement}: {claim.display_verdict}")
            parts += [_format_markdown_table(_tabulate_claim(claim))] if claim.results else []
        for name, table in self.tables.items():
            parts += [f"## {table.title}", _escape_markdown(table.caption)]
            parts.append(_format_markdown_table(_tabulate_results(table)))
            parts += [f"![{table.title}](plots/{file_name})" for file_name in plots.get(name, [])]
        if self.notes:
            parts += ["## Notes", "\n".join(f"- {_escape_markdown(note)}" for note in self.notes)]
        return "\n\n".join(parts) + "\n"

    def __str__(self) -> str:
        lines = [self.summary]
        for number, claim in enumerate(self.claims, 1):
            lines += ["", f"{number}. {claim.statement}: {claim.display_verdict}."]
            lines += [f"   {name}: {first or extra}, p {p}" for name, first, _, extra, p in _format_claim_rows(claim)]
        return "\n".join([*lines, "", _METHOD])


def _serialize_estimates(estimates: dict[str, SeededEstimate]) -> dict[str, Any]:
    return {measure: estimate.to_json() for measure, estimate in estimates.items()}


def _serialize_claim(claim: Claim) -> dict[str, Any]:
    results = [
        {"comparison": row.comparison, "differences": _serialize_estimates(row.differences), "p_holm": row.p_holm}
        for row in claim.results
    ]
    return {"statement": claim.statement, "verdict": claim.verdict, "findings": results}


def _serialize_table(table: ResultTable) -> dict[str, Any]:
    rows = [{"labels": row.labels, "values": _serialize_estimates(row.values)} for row in table.rows]
    return {"title": table.title, "caption": table.caption, "seeds": table.seeds, "rows": rows}


def _format_estimate(value: Estimate | None, format_spec: str = ".3f") -> str:
    if value is None:
        return ""
    return f"{value.mean:{format_spec}}" + (
        "" if value.low is None else f" [{value.low:{format_spec}}, {value.high:{format_spec}}]"
    )


def _format_claim_rows(claim: Claim) -> list[list[str]]:
    """Return a row per comparison: its name, the two measures, the additional measure if any, and the p-value."""
    rows = []
    for result in claim.results:
        extra = next((value for name, value in result.differences.items() if name not in MEASURES), None)
        cells = [_format_estimate(value, "+.3f") for value in (*map(result.differences.get, MEASURES), extra)]
        p_value = "<0.001" if result.p_holm < 0.001 else f"{result.p_holm:.3f}"
        rows.append([result.comparison, *cells, p_value + " *" * abs(result.sign)])
    return rows


def _tabulate_claim(claim: Claim) -> TextTable:
    header, rows = ["Difference", *MEASURES, "Separation", "p-value"], _format_claim_rows(claim)
    columns = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return TextTable([header[column] for column in columns], [[row[column] for column in columns] for row in rows], 1)


def _tabulate_results(table: ResultTable) -> TextTable:
    first_row = table.rows[0]
    header = [name.replace("_", " ").capitalize() for name in first_row.labels]
    header += [name if name in MEASURES else name.capitalize() for name in first_row.values]
    rows = [[*map(str, row.labels.values()), *map(_format_estimate, row.values.values())] for row in table.rows]
    return TextTable(header, rows, len(first_row.labels))


def _escape_markdown(text: str) -> str:
    """Escape the Markdown syntax in `text`. A bracket is escaped only after `]`, where it would form a link."""
    return re.sub(r"([\\`*_<|$]|(?<=\])[(\[])", r"\\\1", " ".join(text.split()))


def _format_markdown_table(table: TextTable) -> str:
    delimiter_row = "|" + "---|" * table.label_count + "--:|" * (len(table.header) - table.label_count)
    header, *rows = ("| " + " | ".join(map(_escape_markdown, row)) + " |" for row in (table.header, *table.rows))
    return "\n".join([header, delimiter_row, *rows])
