"""Relevance labels: TREC's format, and tables of query, document and grade."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any, cast

import numpy as np
import pyarrow as pa

from lcerank.config.data import Columns, ReadOptions
from lcerank.data.readers.cells import LISTS
from lcerank.data.readers.column_names import RANK_WORDS, has_any_word, normalize_name
from lcerank.data.readers.columns import QRELS
from lcerank.data.readers.frames import NESTED, convert_to_text, parse_number
from lcerank.data.readers.grades import MAX_GRADE_COUNT, GradeScale, Judgments, list_values, suggest_conversion
from lcerank.data.readers.grid import find_qrels_conflict
from lcerank.data.readers.label_audit import LabelAudit, read_split
from lcerank.data.readers.named_datasets import is_dataset_name
from lcerank.data.readers.records import Records, Source, is_path
from lcerank.data.readers.roles import format_column_flag
from lcerank.data.readers.text_files import TextFileReader
from lcerank.data.readers.trec import LineBlock, escape_ids, read_blocks, unescape_ids
from lcerank.errors import InputError
from lcerank.storage.artifacts import StrPath, write_file

Qrels = dict[str, dict[str, int]]

_HEADER = r"^#?(q|query|topic)[-_ ]?(id)?\s.*\s(score|grade|label|rel|relevance)$"
_ID_SEPARATOR = re.compile(r"\s*[,;|]\s*")  # Within a cell of a column such as doc_ids.
_MAX_TYPICAL_GRADE = 100
_MAX_UNTIED_GRADE_COUNT = 5  # Judgments of more documents for one query nearly always have a tie.
_SAMPLE_SIZE = 1000


def read_qrels(source: Source, columns: Columns | None = None, **read_options: Any) -> Qrels:
    """Return the grades by query id and document id. `read_options` are `grade_map`, `grade_threshold` and the like."""
    qrels: Qrels = {}
    for split_qrels in read_qrels_by_split(source, ReadOptions.convert(columns, **read_options), "train").values():
        qrels |= {query_id: qrels.get(query_id, {}) | grades for query_id, grades in split_qrels.items()}
    return qrels


def read_qrels_by_split(source: Source, options: ReadOptions, default_split: str) -> dict[str, Qrels]:
    """Return the qrels of each split that the source's split column names. Other rows are in `default_split`."""
    records = Records(source, QRELS, options, "The qrels")
    splits: dict[str, Judgments[str]] = defaultdict(Judgments)
    if text := records.get_trec_text():
        for line_number, query_id, document_id, grade in _read_trec_labels(text, records):
            splits[default_split].add_grade(query_id, document_id, grade, line_number)
    else:
        _add_table_labels(records, splits, default_split)
    if not splits:
        raise InputError(f"{records.name}: the table has no labels, or only a header. Add labels.")
    for judgments in splits.values():
        judgments.merge_repeats(records.summary)
        if records.has_column_names or (is_path(source) and not is_dataset_name(source)):
            _reject_run_scores(judgments.qrels, records)
    return {split: judgments.qrels for split, judgments in splits.items()}


def _reject_run_scores(qrels: Qrels, records: Records) -> None:
    """Raise an `InputError` if the grades, from a column "score" or an unnamed column 3, resemble a run's scores."""
    name, schema = records.summary.roles.get("grade", ""), records.schema
    is_explicit = "grade" in schema.user_columns or GradeScale(schema.options).is_user_defined
    if is_explicit or normalize_name(name) not in ("score", "scores", "column3"):
        return
    rankings = [[*grades.values()] for grades in islice(qrels.values(), _SAMPLE_SIZE)]
    scores = sorted({score for ranking in rankings for score in ranking}, reverse=True)
    steps = {np.sign(second - first) for ranking in rankings for first, second in pairwise(ranking)}
    has_ranks = any(has_any_word(column, RANK_WORDS) for column in records.summary.unread_columns)
    exceeds_scale = scores[0] >= MAX_GRADE_COUNT
    if (
        (len(scores) > MAX_GRADE_COUNT and (records.has_column_names or 1 not in steps))
        or (has_ranks and (exceeds_scale or (scores[0] > 1 and -1 in steps and 1 not in steps)))
        or (steps == {-1} and (exceeds_scale or max(map(len, rankings)) > _MAX_UNTIED_GRADE_COUNT))
    ):
        name = name.removeprefix("column ")
        raise InputError(
            f"{records.name}: the column {name!r} ({list_values([*map(str, scores)])}) looks like the scores of a run, "
            f"and not like grades. If it contains grades, pass {format_column_flag('grade', name)}."
        )


def _add_table_labels(records: Records, splits: dict[str, Judgments[str]], default_split: str) -> None:
    """Add the grades of `records` to `splits`. A row may list several documents."""
    audit = LabelAudit(records)
    cell_grades: dict[Any, int] = {}
    repeated_grades: list[int] = []
    for record in records:
        query_id, ids, cell = record["query_id"], record["id"], record.get("grade")
        # A row of only two ids and a grade that has been seen, as in BEIR, adds no evidence for the audit.
        if len(record) == 3 and type(ids) is type(cell) is str and query_id and ids and cell in cell_grades:
            repeated_grades.append(grade := cell_grades[cell])
            splits[default_split].add_grade(query_id, ids, grade, records.line_number)
            continue
        is_plural = normalize_name(records.summary.roles["id"]).endswith("ids")
        ids = ids if isinstance(ids, LISTS) else _ID_SEPARATOR.split(ids) if is_plural and type(ids) is str else [ids]
        audit.observe_columns(query_id, record)
        for document_id, grades in zip(ids, audit.read_grades(query_id, record, len(ids)), strict=True):
            if type(document_id) is not str and isinstance(document_id, NESTED):
                raise records.create_error(f"the id is a {type(document_id).__name__}. Make it a string.")
            if grades and not (query_id and convert_to_text(document_id)):
                raise records.create_error(
                    f"the {'id' if query_id else 'query id'} is empty. Fill it in, or remove the row."
                )
            audit.count_grades(grades)
            for grade in grades:
                split = read_split(record, records) or default_split
                splits[split].add_grade(query_id, convert_to_text(document_id), grade, records.line_number)
                if type(cell) is str and not is_plural:
                    cell_grades[cell] = grade
    if repeated_grades:
        audit.count_grades(repeated_grades)
    audit.check_table()


def _read_trec_labels(text: TextFileReader, records: Records) -> Iterator[tuple[int, str, str, int]]:
    """Yield the line number, query id, document id and grade of each line."""
    scale, summary = GradeScale(records.schema.options), records.summary
    grade_counts: Counter[int] = Counter()
    indices: dict[str, int] = {}
    column_count = 0
    for block in read_blocks(text, QRELS.expected, trec_width=4, header=_HEADER):
        column_count = column_count or int(np.clip(block.column_counts[0], 3, 4))
        problem = f"does not have {column_count} columns. Use {QRELS.expected}, tab-separated if ids contain spaces."
        block.reject_lines(block.column_counts != column_count, problem)
        indices = indices or _find_trec_columns(block, column_count, records)
        query_ids, document_ids = (
            unescape_ids(block.parse_ids(indices[role])).to_pylist() for role in ("query_id", "id")
        )
        cells = block.get_column(indices["grade"]).to_pylist()
        grades = list(map(scale.convert_cell, cells))
        if None in grades:
            labels = [*dict.fromkeys(cells)]
            block.reject_lines(
                np.array([grade is None for grade in grades]),
                f"has a grade that is not an integer. The grades are {list_values(labels)}. Convert them with "
                f"{suggest_conversion(labels) or '--grade-map'}, where 0 is irrelevant and 1 or more is relevant.",
            )
        summary.example = summary.example or {"query_id": query_ids[0], "id": document_ids[0], "grade": cells[0]}
        summary.row_count += len(grades)
        grade_counts.update(cast(list[int], grades))
        yield from zip(block.line_numbers.tolist(), query_ids, document_ids, cast(list[int], grades), strict=True)
    summary.set_grade_counts(grade_counts)


def _find_trec_columns(block: LineBlock, column_count: int, records: Records) -> dict[str, int]:
    """Return the index of each role's column: TREC's, unless the user selected the grade's column by number."""
    indices = {"query_id": 0, "id": column_count - 2, "grade": column_count - 1}
    numbers = {role: int(name) - 1 for role, name in records.schema.user_columns.items() if name.isdecimal()}
    if "grade" in numbers:
        indices |= {"id": 1} | {role: index for role, index in numbers.items() if role in indices}
        if len({*indices.values()} & {*range(column_count)}) < len(indices):
            raise records.create_error("it does not have the columns selected by number.", block.line_numbers[0])
    elif column_count == 4 and (
        problem := find_qrels_conflict(*(block.get_column(index).to_pylist() for index in range(3)))
    ):
        raise records.create_error(f"it {problem}", block.line_numbers[0])
    elif (
        column_count == 3
        and (kind := _classify_third_column(block))
        and not GradeScale(records.schema.options).is_user_defined
    ):
        problem = f"column 3 looks like {kind}, and not like grades. If it contains grades, pass --grade-column 3."
        raise records.create_error(problem, block.line_numbers[0])
    records.summary.roles = {role: f"column {index + 1}" for role, index in indices.items()}
    return indices


def _classify_third_column(block: LineBlock) -> str | None:
    """Return what the last of three columns holds if it is not grades, as in MS MARCO's runs and id triples."""
    query_ids, cells = (block.get_column(index)[:_SAMPLE_SIZE].to_pylist() for index in (0, 2))
    if len(cells) > 2 and sum(parse_number(cell) > _MAX_TYPICAL_GRADE for cell in cells) > 0.8 * len(cells):
        return "document ids"
    row_counts: Counter[str] = Counter()
    for query_id, cell in zip(query_ids, cells, strict=True):
        row_counts[query_id] += 1
        if cell != str(row_counts[query_id]):
            return None
    return "the ranks of a run" if sum(count > 2 for count in row_counts.values()) > 1 else None


def write_qrels(qrels: Qrels, path: StrPath, overwrite: bool = False) -> None:
    """Write TREC qrels, with ids spelled as in a written run."""
    queries = pa.array([query for query, grades in qrels.items() for _ in grades], pa.large_string())
    documents = pa.array([document for grades in qrels.values() for document in grades], pa.large_string())
    rows = zip(
        escape_ids(queries, first_column=True).to_pylist(),
        escape_ids(documents).to_pylist(),
        (grade for grades in qrels.values() for grade in grades.values()),
        strict=True,
    )
    with write_file(path, overwrite) as stream:
        stream.writelines(f"{query} 0 {document} {grade}\n" for query, document, grade in rows)
