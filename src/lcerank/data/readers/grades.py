"""Converts label cells to integer grades, and merges several judgments of one pair."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Hashable, Iterable
from functools import lru_cache
from statistics import median_high
from typing import Any

from lcerank.config.data import ReadOptions
from lcerank.data.readers.cells import MISSING_VALUES
from lcerank.data.readers.frames import convert_to_text, parse_number
from lcerank.data.readers.summary import TableSummary
from lcerank.data.readers.text_files import quote_excerpt

MAX_GRADE_COUNT = 11  # A scale of 0 to 10.

_MAX_GRADE = 1 << 31
_BINARY_GRADES = {
    **dict.fromkeys(("yes", "y", "true", "relevant", "positive", "correct"), 1),
    **dict.fromkeys(("no", "n", "false", "irrelevant", "not relevant", "non relevant", "negative", "incorrect"), 0),
}
# The relevance threshold of such a scale is unknown, so these mappings are suggested and never applied.
_SUGGESTED_GRADES = {
    **dict.fromkeys(("exact", "e", "perfect", "excellent", "highly relevant", "very relevant"), 2),
    **dict.fromkeys(("substitute", "s", "partial", "partially relevant", "somewhat relevant", "good", "fair"), 1),
    **dict.fromkeys(("match", "helpful", "pos", "accepted", "accept", "approved", "right", "pass", "x", "up"), 1),
    **dict.fromkeys(("complement", "c", "i", "bad", "poor", "wrong", "no match", "unrelated", "off topic"), 0),
    **dict.fromkeys(("not helpful", "unhelpful", "neg", "hard negative", "rejected", "reject", "fail", "down"), 0),
    **dict.fromkeys(("✓", "✔", "✅", "👍", "ok", "useful", "duplicate", "entailment", "ja", "oui", "sí", "richtig"), 1),
    **dict.fromkeys(("✗", "✘", "❌", "👎", "useless", "contradiction", "nein", "non", "falsch", "faux"), 0),
}
# These also describe tickets and products, so they indicate a judgment only in a column that has no other values.
_ORDINAL_GRADES = {
    **dict.fromkeys(("high", "very high", "green", "strong", "best", "great"), 2),
    **dict.fromkeys(("medium", "med", "mid", "moderate", "yellow", "amber", "orange", "maybe", "neutral"), 1),
    **dict.fromkeys(("low", "very low", "red", "weak", "worst", "none"), 0),
}


def normalize_label(cell: str) -> str:
    """Return a key that is equal for equivalent spellings, such as 0.50 and 0.5, or Not_Relevant and not relevant."""
    number = parse_number(cell)
    return convert_to_text(number) if math.isfinite(number) else re.sub(r"[\s_-]+", " ", cell.strip()).casefold()


def parse_grade(cell: str) -> int | None:
    """Return the grade that `cell` spells as an integer or as yes or no, or None."""
    number = parse_number(cell)
    return int(number) if abs(number) < _MAX_GRADE and number % 1 == 0 else _BINARY_GRADES.get(normalize_label(cell))


def is_grade_word(cell: str) -> bool:
    """Return whether `cell` is a word, a letter or a symbol of a usual relevance scale."""
    label = normalize_label(cell)
    return label in _BINARY_GRADES or label in _SUGGESTED_GRADES or (len(label) == 1 and not label.isdecimal())


def is_ordinal_scale(cells: list[str]) -> bool:
    """Return whether `cells` are all levels of a scale such as high and low, and include its lowest level."""
    grades = {*map(_suggest_grade, cells)}
    return None not in grades and 0 in grades and len(grades) > 1


def is_irrelevant_word(cell: str) -> bool:
    """Return whether `cell` is a word such as "irrelevant" or "bad". Numbers, letters and booleans are not."""
    return is_grade_word(cell) and _suggest_grade(cell) == 0 and len(cell) > 2 and cell.lower() != "false"


def _suggest_grade(cell: str) -> int | None:
    label = normalize_label(cell)
    return _SUGGESTED_GRADES.get(label, _ORDINAL_GRADES.get(label, parse_grade(cell)))


def are_binary(values: Iterable[Any]) -> bool:
    """Return whether the non-empty `values` are all like 1 and 0. A constant "yes" or "no" may be a text."""
    cells = {convert_to_text(value) for value in values} - MISSING_VALUES
    return cells not in (set(), {"yes"}, {"no"}) and all(parse_grade(cell) in (0, 1) for cell in cells)


def suggest_conversion(cells: list[str]) -> str:
    """Return the flag that converts the distinct `cells` to grades, or "" if they are grades already."""
    cells = [cell for cell in cells if cell not in MISSING_VALUES]
    if all(parse_grade(cell) is not None for cell in cells):
        return ""
    numbers = [parse_number(cell) for cell in cells]
    if all(map(math.isfinite, numbers)):
        return f"--grade-threshold {0.5 if min(numbers) >= 0 and max(numbers) <= 1 else 'X'}"
    grades = {cell: _suggest_grade(cell) for cell in cells}
    if not all(map(is_grade_word, cells)) and len(cells) > MAX_GRADE_COUNT:
        return "--grade-map LABEL=N,..."
    pairs = [f"{cell[:60]}={'N' if grade is None else grade}" for cell, grade in grades.items()]
    return f"--grade-map {shlex.quote(','.join(pairs))}"


class GradeScale:
    """Converts one table's label cells, by the `grade_map` and `grade_threshold` of `options` if they are set."""

    def __init__(self, options: ReadOptions) -> None:
        grade_map = options.grade_map or {}
        self._grade_map = {normalize_label(convert_to_text(label)): int(grade) for label, grade in grade_map.items()}
        self._threshold = options.grade_threshold
        self.is_user_defined = bool(grade_map) or self._threshold is not None
        self.convert_cell = lru_cache(maxsize=256)(self._convert_cell)

    def _convert_cell(self, cell: str) -> int | None:
        """Return the grade of `cell`, or None if it is empty or has no conversion."""
        if (label := normalize_label(cell)) in self._grade_map:
            return self._grade_map[label]
        if self._threshold is not None and math.isfinite(number := parse_number(cell)):
            return int(number >= self._threshold)
        return parse_grade(cell)


class Judgments[Key: Hashable]:
    """Grades by query and document, in `qrels`. A pair that is judged several times gets the median grade.

    Of two middle grades the higher is taken, because a false negative harms training more than a false positive.
    """

    def __init__(self) -> None:
        self.qrels: dict[str, dict[Key, int]] = {}
        self._repeats: dict[tuple[str, Key], tuple[int, Counter[int]]] = {}

    def add_grade(self, query_id: str, document: Key, grade: int, line_number: int) -> None:
        if (grades := self.qrels.get(query_id)) is None:
            self.qrels[query_id] = {document: grade}
        elif document not in grades:
            grades[document] = grade
        else:
            self._repeats.setdefault((query_id, document), (line_number, Counter([grades[document]])))[1][grade] += 1

    def merge_repeats(self, summary: TableSummary) -> None:
        """Set the grade of each pair whose judgments disagree, and report their count in `summary`."""
        conflicts = {pair: repeat for pair, repeat in self._repeats.items() if len(repeat[1]) > 1}
        for (query_id, document), (_, grade_counts) in conflicts.items():
            self.qrels[query_id][document] = median_high(grade_counts.elements())
        self._repeats = {}
        if conflicts:
            line_number, grade_counts = next(iter(conflicts.values()))
            summary.add_note(
                f"{len(conflicts):,} {'pair has' if len(conflicts) == 1 else 'pairs have'} conflicting grades, such as "
                f"the one on line {line_number} ({' and '.join(map(str, grade_counts))}). Each gets the median of its "
                "grades, or the higher of two middle grades."
            )


def list_values(cells: list[str]) -> str:
    return ", ".join(map(quote_excerpt, cells[:MAX_GRADE_COUNT])) + ", …" * (len(cells) > MAX_GRADE_COUNT)
