"""Evaluate runs, and compare them with paired significance tests."""

import csv
import json
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import lcerank
from lcerank.cli.inputs import add_columns
from lcerank.cli.options import add_settings
from lcerank.config.data import ReadOptions
from lcerank.config.recipe import Recipe
from lcerank.config.settings import pop_keywords
from lcerank.errors import InputError
from lcerank.text import escape_cell


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("qrels", metavar="QRELS", help="labels: TREC qrels, a table, or a dataset directory")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="each run is compared with those before it")
    help = "nDCG@k, MRR@k, R@k, P@k, MAP or Judged@k; repeatable (default: nDCG@10, MRR@10, R@100, MAP)"
    parser.add_argument("-m", "--measure", dest="measures", metavar="NAME", action="append", help=help)
    add_settings(parser, Recipe(), "relevance_level")
    help = "the corpus, if the runs list chunks or the labels contain document texts"
    parser.add_argument("--corpus", metavar="FILE", help=help)
    help = "drop each result whose document id is its query's id, as BEIR does"
    parser.add_argument("--ignore-identical-ids", action="store_true", help=help)
    parser.add_argument("--per-query", action="store_true", help="print each query's values, as TSV or within the JSON")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON instead of the table")
    add_columns(parser)


def run_command(qrels: str, runs: list[str], per_query: bool = False, as_json: bool = False, **arguments: Any) -> None:
    from lcerank.data.labels import read_labels

    read_options = ReadOptions.pop_from(arguments)
    runs_by_name = {name: lcerank.Run.read(path, read_options) for name, path in _name_runs(runs).items()}
    keywords = pop_keywords(arguments, "corpus") | {"relevance_level": arguments.get("relevance_level", 1)}
    labels = read_labels(qrels, read_options, runs=runs_by_name.values(), for_evaluation=True, **keywords)
    corpus = labels.corpus if "corpus" in keywords else None
    comparison = lcerank.compare(
        labels.get_evaluation_qrels(runs_by_name.values()), runs_by_name, corpus=corpus, **arguments
    )
    if not per_query:
        print(json.dumps(comparison.to_json(), indent=2) if as_json else comparison.table())
        return
    per_query_values = {
        name: {
            query: {measure: float(column[row]) for measure, column in evaluation.per_query.items()}
            for row, query in enumerate(evaluation.query_ids)
        }
        for name, evaluation in comparison.evaluations.items()
    }
    if as_json:
        print(json.dumps(comparison.to_json() | {"per_query": per_query_values}, indent=2))
        return
    writer = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
    writer.writerow(["run", "query", *comparison.measures])
    for name, queries in per_query_values.items():
        for query, measures in queries.items():
            writer.writerow([escape_cell(name), escape_cell(query), *(f"{value:.4f}" for value in measures.values())])


def _name_runs(paths: list[str]) -> dict[str, str]:
    """Return `paths` keyed by file stem, or by full path if two stems are equal."""
    if len(set(paths)) < len(paths):
        raise InputError(f"Duplicate run {max(paths, key=paths.count)}. Pass each run once.")
    names = [Path(path.removesuffix(".gz")).stem for path in paths]
    return dict(zip(names if len(set(names)) == len(names) else paths, paths, strict=True))
