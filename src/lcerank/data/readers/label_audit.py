"""Reads a label table's grades, and checks against all of its rows that no evidence about relevance is ignored."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lcerank.data.readers import column_names as words
from lcerank.data.readers.cells import DATE, LISTS, MISSING_VALUES
from lcerank.data.readers.column_names import get_head_word, has_any_word, is_metadata_name, normalize_name, parse_split
from lcerank.data.readers.columns import NONE
from lcerank.data.readers.frames import convert_to_text, parse_number
from lcerank.data.readers.grades import (
    MAX_GRADE_COUNT,
    GradeScale,
    is_grade_word,
    is_irrelevant_word,
    is_ordinal_scale,
    list_values,
    parse_grade,
    suggest_conversion,
)
from lcerank.data.readers.records import Records
from lcerank.data.readers.roles import format_column_flag, format_grade_flags, is_row_counter
from lcerank.data.readers.text_files import quote_excerpt
from lcerank.errors import InputError

_MAX_TRACKED_QUERIES = 10_000
_MAX_LABEL_LENGTH = 40
_MAX_CELL_LENGTH = 120
_MAX_WORD_GRADE_COUNT = 5  # A scale of words with more levels is rare, and a list of categories with more is not.
_MIN_QUERY_REPEATS = 3
_MIN_SERIAL_NUMBER = 1_000_000  # Timestamps and reference numbers are larger, and no judgment is.
_GRADE_SOURCE_WORDS = words.make_word_set("annotator rater judge assessor note comment")
_RESULT_WORDS = words.PREDICTION_WORDS | {"result", "hit", "top", "topk"}
_CODE_WORDS = words.make_word_set("language lang locale country size")  # Codes such as ja, no or S are not grades.
_STATE_WORDS = words.make_word_set("published active draft public archived deleted stock edited updated modified")
_FREE_FORM_WORDS = words.make_word_set("category group priority color colour tag")  # Metadata that may encode grades.
_GENERIC_GRADE_WORDS = words.make_word_set("score rating label")
_RELEVANCE_WORDS = words.make_word_set("relevance relevancy relevant judgment judgement esci")


def _extract_cell(value: Any) -> str:
    return convert_to_text(value.get("value", value) if isinstance(value, Mapping) else value).strip()


@dataclass
class ColumnProfile:
    """Statistics of one column. `values` has its first distinct cells, up to one more than a grade scale can have."""

    values: dict[str, None] = field(default_factory=dict)
    cell_count: int = 0
    query_repeat_count: int = 0
    varies_within_query: bool = False
    _first_values: dict[int, str] = field(default_factory=dict)

    def add_value(self, query: str, value: Any) -> None:
        for item in value if isinstance(value, LISTS) else [value]:
            cell = _extract_cell(item)[:_MAX_CELL_LENGTH]
            self.cell_count += 1
            if len(self.values) <= MAX_GRADE_COUNT:
                self.values[cell] = None
            if (key := hash(query)) in self._first_values:
                self.query_repeat_count += 1
                self.varies_within_query |= self._first_values[key] != cell
            elif len(self._first_values) < _MAX_TRACKED_QUERIES:
                self._first_values[key] = cell

    @property
    def labels(self) -> list[str]:
        return [cell for cell in self.values if cell not in MISSING_VALUES]

    @property
    def is_numeric(self) -> bool:
        return all(math.isfinite(parse_number(cell.removesuffix("%"))) for cell in self.labels)

    @property
    def is_scale(self) -> bool:
        return len(self.values) <= MAX_GRADE_COUNT

    @property
    def is_binary(self) -> bool:
        return all(parse_grade(cell) in (0, 1) for cell in self.labels)

    @property
    def is_query_attribute(self) -> bool:
        """Whether many queries have several rows, and the value is constant within each query."""
        min_repeat_count = max(_MIN_QUERY_REPEATS, min(self.cell_count, _MAX_TRACKED_QUERIES) / 4)
        return not self.varies_within_query and self.query_repeat_count >= min_repeat_count

    @property
    def has_grade_words(self) -> bool:
        return 2 * sum(map(is_grade_word, self.labels)) >= len(self.labels) > 0


def _could_mean_irrelevant(name: str, cell: str) -> bool:
    """Return whether the constant `cell` in the column `name` could say that no pair is relevant."""
    if is_irrelevant_word(cell):
        return True
    is_attribute = is_metadata_name(name) or has_any_word(name, words.ID_WORDS | words.RANK_WORDS | {"iteration"})
    if is_attribute and not has_any_word(name, words.JUDGMENT_WORDS):
        return False
    return parse_grade(cell) == int(has_any_word(name, words.NEGATIVE_WORDS))


def could_be_judgment(name: str, profile: ColumnProfile) -> bool:
    """Return whether the unread column `name` could say that some of the table's pairs are not relevant.

    Numbers and small sets of short values could, unless the name or the values show that they are something else.
    """
    labels, head_word = profile.labels, get_head_word(name)
    if not labels or head_word in _CODE_WORDS or all(map(DATE.fullmatch, labels)):
        return False
    if len(profile.values) == 1:
        return _could_mean_irrelevant(name, labels[0])
    is_rubric = profile.varies_within_query and len(labels) <= min(_MAX_WORD_GRADE_COUNT, profile.cell_count / 4)
    has_few_values = is_rubric or (profile.is_scale and max(map(len, labels)) <= _MAX_LABEL_LENGTH)
    if not profile.is_numeric and not has_few_values:
        return False
    if has_any_word(name, words.RANK_WORDS):  # Ranked rows are search results, of which only some are relevant.
        return profile.is_numeric and profile.varies_within_query
    is_boolean = {cell.lower() for cell in labels} <= {"true", "false", "yes", "no", "y", "n"}
    if profile.has_grade_words and not is_boolean:
        return True
    if head_word not in _STATE_WORDS and not profile.is_query_attribute:
        is_word_scale = not profile.is_numeric and is_ordinal_scale(labels)
        if is_word_scale or (head_word in _FREE_FORM_WORDS and profile.is_binary and is_ordinal_scale(labels)):
            return True
    if profile.varies_within_query and head_word not in _STATE_WORDS and len(labels) < profile.cell_count:
        polar_words = words.POSITIVE_WORDS | words.NEGATIVE_WORDS  # As in gold and bm25, or in hard_negative.
        if profile.is_binary or any(has_any_word(cell, polar_words - {"reference"}) for cell in labels):
            return True
    if head_word in words.ID_WORDS or "unnamed" in name.lower() or normalize_name(name).startswith("_indexlevel"):
        has_repeats = profile.is_scale and 2 * len(labels) <= profile.cell_count
        return has_repeats and has_any_word(name, _RELEVANCE_WORDS | _GENERIC_GRADE_WORDS | {"grade"})
    if has_any_word(name, words.JUDGMENT_WORDS) or (is_rubric and head_word in ("note", "comment", "tag", "priority")):
        return True
    if is_rubric and profile.is_numeric and head_word in _FREE_FORM_WORDS:
        return True
    # Numbers under a rater's name are grades, and so are those under "note", the French and German term.
    if is_metadata_name(name) and not (head_word in _GRADE_SOURCE_WORDS and (profile.is_numeric or is_boolean)):
        return False
    if profile.is_binary:
        return True
    is_class = head_word in words.CLASS_WORDS and not profile.is_numeric and not profile.varies_within_query
    if profile.is_query_attribute or is_class:
        return False
    if profile.is_numeric:
        if all(parse_number(cell) >= _MIN_SERIAL_NUMBER for cell in labels):
            return False
        is_distinct = not profile.is_scale or len(labels) == profile.cell_count
        return not (is_distinct and is_row_counter(labels) and profile.cell_count > _MAX_WORD_GRADE_COUNT)
    max_count = MAX_GRADE_COUNT if profile.varies_within_query else _MAX_WORD_GRADE_COUNT
    return len(labels) <= max_count and len(profile.values) < profile.cell_count


class LabelAudit:
    """Call `observe_columns`, `read_grades` and `count_grades` for each of the `records`, then `check_table`.

    Without a grade column, each pair has the grade `implied_grade`.
    """

    def __init__(self, records: Records, implied_grade: int = 1) -> None:
        self._records, self._implied_grade = records, implied_grade
        self._scale = GradeScale(records.schema.options)
        self._grade_profile = ColumnProfile()
        self._unread: dict[str, ColumnProfile] = defaultdict(ColumnProfile)
        self._first_invalid: tuple[int, str] | None = None
        self._has_implied_grades = False
        self._max_document_count = self._total_document_count = 0
        self._grade_counts: dict[int, int] = defaultdict(int)  # Faster to increment than a Counter.
        self._unjudged_count = 0
        self._reference_counts: Counter[str] = Counter()

    def count_grades(self, grades: list[int]) -> None:
        """Count `grades` for the summary. An empty list is one unjudged pair."""
        self._unjudged_count += not grades
        for grade in grades:
            self._grade_counts[grade] += 1

    def observe_columns(self, query: str, record: Mapping[str, Any]) -> None:
        schema = self._records.schema
        for name in record:
            if name not in schema.names and not schema.is_ignored(name):
                self._unread[name].add_value(query, record[name])

    def convert_references(self, record: dict[str, Any], document_keys: list[set[str]]) -> None:
        """Find the values of `record` that select listed documents by one of their `document_keys`, such as the id.

        In the grade column such a value is replaced with binary grades, and in another column it is counted.
        """
        known_keys, roles = set().union(*document_keys) - {""}, self._records.summary.roles
        for key in record.keys() - {"query", "query_id", "text", "split"}:
            cells = [*map(convert_to_text, record[key] if isinstance(record[key], LISTS) else [record[key]])]
            grades = [int(not keys.isdisjoint(cells)) for keys in document_keys]
            is_reference = 0 < len(cells) < len(grades) and known_keys.issuperset(cells) and not all(grades)
            if is_reference and key != "grade":
                self._reference_counts[roles.get(key, key)] += 1
            elif is_reference and not any(len(cell) == 1 for cell in cells):  # A single digit is a grade.
                record[key] = grades

    def read_grades(self, query: str, record: Mapping[str, Any], document_count: int) -> list[list[int]]:
        """Return the grades of each of the record's documents: none if it is unjudged, several for several raters."""
        if "grade" not in self._records.summary.roles:
            self._has_implied_grades = True
            self._max_document_count = max(self._max_document_count, document_count)
            self._total_document_count += document_count
            return [[self._implied_grade]] * document_count
        value = record.get("grade", "")
        if document_count > 1 and isinstance(value, str) and len(cells := re.split("[,;|]", value)) > 1:
            value = cells
        if not isinstance(value, LISTS):
            name = self._records.summary.roles["grade"]
            if (
                document_count > 1
                and get_head_word(name) == "label"
                and "grade" not in self._records.schema.user_columns
            ):
                raise self._records.create_error(
                    f"the row has {document_count} documents and one {quote_excerpt(name)}, which could be an index. "
                    f"Use a list of grades; if it is each document's grade, pass {format_column_flag('grade', name)}."
                )
            return [self.convert_cells(query, [value]) for _ in range(document_count)]
        if document_count == 1:
            return [self.convert_cells(query, value)]
        if len(value) != document_count:
            raise self._records.create_error(
                f"the row has {document_count} documents and {len(value)} grades. Provide one grade per document."
            )
        return [self.convert_cells(query, [cell]) for cell in value]

    def convert_cells(self, query: str, cells: Any) -> list[int]:
        """Return the grades of the non-empty `cells`. An invalid cell is reported by `check_table`."""
        grades = []
        for value in cells:
            cell = _extract_cell(value)
            self._grade_profile.add_value(query, cell)
            if (grade := self._scale.convert_cell(cell)) is not None:
                grades.append(grade)
            elif cell not in MISSING_VALUES and self._first_invalid is None:
                self._first_invalid = self._records.line_number, cell
        return grades

    def check_table(self, has_explicit_positives: bool = False) -> None:
        """Raise an `InputError`, with the flags that resolve it, if the grades that were read may be wrong.

        `has_explicit_positives` says that the table names its documents as positives and negatives.
        """
        records, summary = self._records, self._records.summary
        grade_name, user_name = summary.roles.get("grade"), records.schema.user_columns.get("grade")
        candidates = {name: profile for name, profile in self._unread.items() if could_be_judgment(name, profile)}
        self._check_splits()
        if has_explicit_positives:  # Fractions and columns such as pos_scores are then teacher scores.
            candidates = {
                name: profile
                for name, profile in candidates.items()
                if (profile.has_grade_words or (profile.is_scale and not suggest_conversion(profile.labels)))
                and not has_any_word(name, words.RANK_WORDS | {"score", "positive", "neg", "negative"})
            }
        if grade_name is None:
            if user_name != NONE and not has_explicit_positives:
                self._check_selector_columns()
            if candidates and user_name != NONE:
                raise InputError(
                    f"{records.name}: no column is read as the grade, but {self._describe_candidates(candidates)}"
                )
        elif self._has_implied_grades:
            raise InputError(f"{records.name}: only the later records have the grade {grade_name!r}. Add it to all.")
        else:
            if has_any_word(grade_name, words.RANK_WORDS) and not self._scale.is_user_defined:
                raise InputError(
                    f"{records.name}: the column {quote_excerpt(grade_name)} is a rank, where 1 is best, and a grade "
                    f"is higher for better documents. Name a column of judgments with --grade-column."
                )
            is_inferred = user_name is None and not self._scale.is_user_defined and records.has_column_names
            if is_inferred and get_head_word(grade_name) in _GENERIC_GRADE_WORDS:
                self._check_generic_grades(grade_name, candidates)
            self._check_conversion(grade_name)
        summary.set_grade_counts(Counter(self._grade_counts))
        if count := self._unjudged_count:
            total = count + sum(self._grade_counts.values())
            summary.add_note(f"{count:,} of {total:,} pairs have an empty grade, and are left unjudged.")

    def _check_selector_columns(self) -> None:
        """Refuse lists of documents beside a column that could select the relevant ones, by key or by index."""
        text_name = self._records.summary.roles.get("text", "")
        is_inferred = "text" not in self._records.schema.user_columns
        if self._max_document_count > 1 and is_inferred and has_any_word(text_name, _RESULT_WORDS):
            raise InputError(
                f"{self._records.name}: the column {quote_excerpt(text_name)} may hold search results and not labels. "
                f"Add a list of grades; if every pair is relevant, pass --grade-column {NONE}."
            )
        for name, count in self._reference_counts.items():
            if 2 * count > self._records.summary.row_count and not self._records.schema.is_ignored(name):
                raise InputError(
                    f"{self._records.name}: the column {quote_excerpt(name)} names some of each row's documents. If "
                    f"only those are relevant, pass {format_column_flag('grade', name)}; if every pair is relevant, "
                    f"pass --grade-column {NONE}."
                )
        for name, profile in self._unread.items() if self._max_document_count > 1 else ():
            are_indices = all(0 <= parse_number(cell) <= self._max_document_count for cell in profile.labels)
            is_unaligned = (
                profile.cell_count < self._total_document_count and normalize_name(name) not in words.ID_WORDS
            )
            if profile.labels and are_indices and is_unaligned and not is_metadata_name(name):
                raise InputError(
                    f"{self._records.name}: the column {quote_excerpt(name)} ({list_values(profile.labels)}) could be "
                    f"the index of the relevant document. If it is, replace it with a list of grades; if every pair "
                    f"is relevant, pass --grade-column {NONE}."
                )

    def _check_conversion(self, grade_name: str) -> None:
        if self._first_invalid:
            line_number, cell = self._first_invalid
            labels = [*dict.fromkeys([*self._grade_profile.labels, cell])]
            flag = suggest_conversion(labels)
            raise self._records.create_error(
                f"the grade {quote_excerpt(cell)} is not an integer, yes or no. The column "
                f"{quote_excerpt(grade_name)} has {list_values(labels)}. Convert them with {flag}, where 0 is "
                f"irrelevant and 1 or more is relevant; if every pair is relevant, pass --grade-column {NONE}.",
                line_number,
            )

    def _check_generic_grades(self, name: str, candidates: dict[str, ColumnProfile]) -> None:
        """A "score", "rating" or "label" may be a retriever's score, a product's stars or a class number."""
        profile, source = self._grade_profile, self._records.name
        if has_any_word(name, _RELEVANCE_WORDS):
            return
        is_label = get_head_word(name) == "label"
        has_negatives = any(role.startswith("negative") for role in self._records.summary.roles)
        if is_label and has_negatives and any(parse_grade(cell) != 1 for cell in profile.labels):
            flags = format_grade_flags(name, profile.labels)
            raise InputError(
                f"{source}: the column {quote_excerpt(name)} ({list_values(profile.labels)}) could select the "
                f"preferred text of each row. If it does, swap the texts where the negative is preferred, and remove "
                f"the column. If it grades only the positive, pass {flags}; if every positive is relevant, pass "
                f"--grade-column {NONE}."
            )
        # Beside "label", only a column that is named for relevance is a candidate.
        candidates = {
            candidate: other
            for candidate, other in candidates.items()
            if not has_any_word(candidate, words.RANK_WORDS | words.PREDICTION_WORDS)
            and (other.is_binary or other.has_grade_words or has_any_word(candidate, words.JUDGMENT_WORDS))
            and (has_any_word(candidate, _RELEVANCE_WORDS) if is_label else other.varies_within_query)
            and other.is_scale
        }
        if candidates:
            raise InputError(
                f"{source}: the grade could be {quote_excerpt(name)} ({format_column_flag('grade', name)}), "
                f"but {self._describe_candidates(candidates)}"
            )
        if self._first_invalid or self._records.schema.kind == "qrels":
            return
        is_all_relevant = not self._unjudged_count and min(self._grade_counts, default=0) > 1
        is_unpaired = not profile.query_repeat_count and not profile.is_binary and not is_all_relevant
        if is_unpaired or len(profile.labels) > MAX_GRADE_COUNT:
            reason = "each query has one document" if is_unpaired else f"it has over {MAX_GRADE_COUNT} distinct values"
            raise InputError(
                f"{source}: the column {quote_excerpt(name)} ({list_values([*profile.values])}) may not be a relevance "
                f"grade, because {reason}. If it is, pass {format_column_flag('grade', name)} or --grade-threshold X; "
                f"if every pair is relevant, pass --grade-column {NONE}."
            )

    def _describe_candidates(self, candidates: dict[str, ColumnProfile]) -> str:
        ranks = [name for name in candidates if has_any_word(name, words.RANK_WORDS)]
        names = sorted(
            (name for name in candidates if name not in ranks),
            key=lambda name: (not has_any_word(name, words.JUDGMENT_WORDS), not candidates[name].has_grade_words),
        )
        all_relevant = f"if every pair is relevant, pass --grade-column {NONE}."
        if not names:
            return (
                f"the column {quote_excerpt(ranks[0])} ranks each query's documents, so these may be search results "
                f"and not labels. Add a column of grades; {all_relevant}"
            )
        descriptions = " or ".join(
            f"{quote_excerpt(name)} ({list_values([*candidates[name].values])})" for name in names[:5]
        )
        flags = format_grade_flags(names[0], candidates[names[0]].labels)
        caveat = " Clicks are biased towards the top results." * has_any_word(names[0], words.CLICK_WORDS)
        return f"the column {descriptions} could be a judgment. If it is, pass {flags}; {all_relevant}{caveat}"

    def _check_splits(self) -> None:
        for name, profile in self._unread.items():
            splits = {*map(parse_split, profile.labels)} - {None}
            is_open = "split" not in self._records.summary.roles and "split" not in self._records.schema.user_columns
            if is_open and "train" in splits and len(splits) > 1:
                raise InputError(
                    f"{self._records.name}: the column {quote_excerpt(name)} ({list_values(profile.labels)}) could be "
                    f"the split. If it is, pass {format_column_flag('split', name)}; if not, pass --split-column "
                    f"{NONE}."
                )


def read_split(record: Mapping[str, Any], records: Records) -> str | None:
    """Return "train", "dev" or "test" from the record's split column, or None if it is absent or empty."""
    if not (cell := record.get("split", "").strip().lower()):
        return None
    if split := parse_split(cell):
        return split
    if (split := parse_split(records.summary.roles["split"])) and (flag := parse_grade(cell)) in (0, 1):  # is_test
        return split if flag else "test" if split == "train" else None
    raise records.create_error(
        f"the split {quote_excerpt(cell)} is not train, dev or test. Correct it, or pass --split-column {NONE}."
    )
