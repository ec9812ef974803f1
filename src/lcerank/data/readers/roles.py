"""Assigns roles to a table's columns, from their names and from a sample of their values."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from lcerank.config.settings import format_flag
from lcerank.data.readers import column_names as words
from lcerank.data.readers.cells import DATE, LISTS, Samples, collect_texts, compute_mean_length, is_prose
from lcerank.data.readers.column_names import get_head_word, has_any_word, is_metadata_name, normalize_name, parse_split
from lcerank.data.readers.columns import AMBIGUOUS_GRADES, NONE, ColumnSchema
from lcerank.data.readers.frames import convert_to_text, parse_number
from lcerank.data.readers.grades import are_binary, parse_grade, suggest_conversion
from lcerank.data.readers.text_files import quote_excerpt
from lcerank.errors import InputError

_TEXT_WORDS = words.ANSWER_WORDS | words.PASSAGE_WORDS | {"text", "neg", "negative", "rejected", "distractor"}
_SPLIT_WORDS = words.make_word_set("set subset partition fold split")
_MAX_LISTED_COLUMNS = 30


class AmbiguousError(InputError):
    """Two columns could have one role."""


def format_column_flag(role: str, name: str = "") -> str:
    """Return the flag that assigns `role` to the column `name`, quoted for a shell."""
    return f"{format_flag(role)}-column {shlex.quote(name) if name else ''}".rstrip()


def format_grade_flags(name: str, labels: list[str]) -> str:
    """Return the flags that read the column `name` as grades. Binary `labels` under a negated name are inverted."""
    conversion = suggest_conversion(labels)
    if has_any_word(name, words.NEGATIVE_WORDS) and are_binary(labels):
        pairs = (f"{label}={int(not parse_grade(label))}" for label in labels if label)
        conversion = f"--grade-map {shlex.quote(','.join(pairs))}"
    return f"{format_column_flag('grade', name.removeprefix('column '))} {conversion}".rstrip()


def is_negative_column(name: str) -> bool:
    """Return whether `name` is like negative_2, hard_negative_ctxs or wrong_answer."""
    return has_any_word(name, words.NEGATIVE_WORDS) and get_head_word(name) in _TEXT_WORDS


def is_row_counter(values: Sequence[Any]) -> bool:
    cells = [convert_to_text(value) for value in values]
    if len(cells) < 3 or not all(re.fullmatch(r"[0-9]{1,18}", cell) for cell in cells):
        return False
    return all(int(second) == int(first) + 1 for first, second in pairwise(cells))


def describe_columns(names: Sequence[str]) -> str:
    quoted = [quote_excerpt(name) for name in names if name.strip()]
    ellipsis = ", …" * (len(quoted) > _MAX_LISTED_COLUMNS)
    return f"The columns are {', '.join(quoted[:_MAX_LISTED_COLUMNS]) or 'none'}{ellipsis}."


def assign_roles(schema: ColumnSchema, names: Sequence[str], samples: Samples) -> dict[str, int]:
    """Return the index in `names` of each role's column.

    The user's choices come first, then the usual names. `samples` resolves the remaining roles.
    Raises an `InputError`, with the flag that resolves it, if a needed role is missing or ambiguous.
    """
    assignment = _Assignment(schema, names, samples)
    assignment.infer_split()
    if schema.kind == "examples":
        assignment.check_negative_flags()
        assignment.infer_query()
        assignment.prefer_passages_to_answers()
    if "text" in schema.names:
        assignment.infer_text()
    if schema.kind in ("qrels", "results"):
        assignment.check_row_counter()
    assignment.drop_doubtful_roles()
    assignment.check_roles()
    return {role: assignment.matches[role][0] for role in schema.names if role in assignment.matches}


class _Assignment:
    """The candidate columns for each role, in `matches`, and the rules that refine them."""

    def __init__(self, schema: ColumnSchema, names: Sequence[str], samples: Samples) -> None:
        self.schema, self.names, self.samples = schema, names, samples
        self.matches = schema.match_names(names)
        text_name = self._get_name("text")
        is_positive = has_any_word(text_name, words.POSITIVE_WORDS) and not self._is_chosen("text")
        if is_positive and are_binary(samples.get(text_name, [])):  # The column has flags, not positive texts.
            self.matches = schema.match_names(["" if name == text_name else name for name in names])
        for role, name in schema.user_columns.items():
            if name in samples and name not in names:  # An optional key, which this record lacks.
                self.matches.pop(role, None)

    def infer_split(self) -> None:
        if self._is_unassigned("split"):
            self._assign_role("split", [index for index in self._list_unread_indices() if self._contains_splits(index)])

    def check_negative_flags(self) -> None:
        """Refuse a column that has the name of the negatives, but marks rows as negative and holds no texts."""
        for index in (*self.matches.get("negative", []), *self._list_unread_indices()):
            name, values = self.names[index], self._get_values(index)
            if is_negative_column(name) and are_binary(values):
                flags = format_grade_flags(name, [*dict.fromkeys(map(convert_to_text, values))])
                raise AmbiguousError(
                    f"the column {quote_excerpt(name)} has no texts, and could be a judgment. If it is, pass {flags}; "
                    f"if not, pass --ignore-column {shlex.quote(name)}."
                )

    def infer_query(self) -> None:
        """Without a usual name, the query is the column that holds questions."""
        if self._is_unassigned("query"):
            self._assign_role(
                "query", [index for index in self._list_unread_indices() if self._contains_questions(index)]
            )

    def prefer_passages_to_answers(self) -> None:
        """An evaluation set for question answering has answers beside the passages, and only those are documents."""
        candidates = self.matches.get("text", [])
        answers = [index for index in candidates if get_head_word(self.names[index]) in words.ANSWER_WORDS]
        if not answers or self._is_chosen("text"):
            return
        answer_length = max(compute_mean_length(self._get_values(index)) for index in answers)
        passages: list[int] = []
        alternatives: list[int] = []
        for index in (*(index for index in candidates if index not in answers), *self._list_unread_indices()):
            name, values = self.names[index], self._get_values(index)
            is_list = any(isinstance(value, LISTS) for value in values)
            length_ratio = compute_mean_length(values) / max(answer_length, 1)
            is_other_document = not is_metadata_name(name) and (length_ratio > 2 or _names_other_document(name))
            if is_negative_column(name) or not is_prose(values):
                continue
            if has_any_word(name, words.PASSAGE_WORDS) and (is_list or length_ratio > 1):
                (alternatives if has_any_word(name, words.PREDICTION_WORDS) else passages).append(index)
            elif is_list or is_other_document or has_any_word(name, words.POSITIVE_WORDS):
                alternatives.append(index)
        if passages or alternatives:
            self.matches["text"] = passages or [*dict.fromkeys(alternatives + candidates)]

    def infer_text(self) -> None:
        """Without a usual name, the text is the only column of prose, or else the title, or else the document's id."""
        grade_name = self._get_name("grade")
        if (
            self._is_unassigned("text")
            and normalize_name(grade_name) == "relevant"
            and self._contains_texts(self.matches["grade"][0])
        ):
            self.matches["text"] = self.matches.pop("grade")
        if not self._is_unassigned("text"):
            return
        unread = [index for index in self._list_unread_indices() if not is_negative_column(self.names[index])]
        prose = [index for index in unread if is_prose(self._get_values(index))]
        prose = [index for index in prose if not is_metadata_name(self.names[index])]
        passages = [index for index in prose if has_any_word(self.names[index], words.PASSAGE_WORDS)]
        prose = passages if self.schema.kind == "examples" and passages else prose
        is_graded = self.schema.kind == "examples" and "grade" in self.matches
        if not is_graded and any(has_any_word(self.names[index], words.PREDICTION_WORDS) for index in prose):
            return
        self._assign_role("text", prose)
        if self._is_unassigned("text") and "title" in self.matches:
            self.matches["text"] = self.matches.pop("title")
        if self._is_unassigned("text") and self.schema.kind == "examples":
            self._assign_role("text", self.matches.get("id", []))

    def check_row_counter(self) -> None:
        """A column named only "id" may number the rows, while another column identifies the documents."""
        if normalize_name(self._get_name("id")) == "id" and not self._is_chosen("id"):
            values = self._get_values(self.matches["id"][0])
            if len({*map(convert_to_text, values)}) == len(values):
                others = [
                    index for index in self._list_unread_indices() if self._could_identify_documents(index, values)
                ]
                self.matches["id"] = others + self.matches["id"]

    def drop_doubtful_roles(self) -> None:
        """Leave an optional column unread where its name fits a role but the rest of the table does not."""
        for role in "id", "title":
            is_guess = role in self.matches and not self.schema.is_usual_name(self._get_name(role), role)
            if is_guess and role not in self.schema.required_roles and len(self.matches[role]) > 1:
                del self.matches[role]
        if self._is_chosen("rank") and not self._is_chosen("score"):  # The scores may be distances.
            self.matches.pop("score", None)
        if self.schema.kind == "documents" and self._is_inferred("id"):
            unique = [index for index in self.matches.pop("id") if _are_distinct(self._get_values(index))]
            self._assign_role("id", unique)
        if self.schema.kind != "examples":
            return
        text_name, grade_name = self._get_name("text"), self._get_name("grade")
        # Beside an answer, "name" is the respondent's.
        is_bare_name = normalize_name(self._get_name("title")) == "name" and not self._is_chosen("title")
        if is_bare_name and has_any_word(text_name, words.ANSWER_WORDS):
            del self.matches["title"]
        # Beside explicit positives and negatives, "scores" or "labels" are a teacher model's.
        has_negatives = any(map(is_negative_column, self.names))
        is_doubtful = self._is_inferred("grade") or normalize_name(grade_name) in AMBIGUOUS_GRADES.split()
        if has_negatives and "grade" in self.matches:
            is_doubtful |= any("." in convert_to_text(value) for value in self._get_values(self.matches["grade"][0]))
        if has_negatives and is_doubtful and not self._is_chosen("grade"):
            del self.matches["grade"]
        if len(self.matches.get("negative", [])) > 1:  # The others are read by `is_negative_column`.
            del self.matches["negative"][1:]

    def check_roles(self) -> None:
        columns = describe_columns(self.names)
        for role in self.schema.names:
            indices, user_name = self.matches.get(role, []), self.schema.user_columns.get(role, NONE)
            description = "document's id" if role == "id" else role.replace("_", " ")
            if len(indices) == 1 or (not indices and not self._is_required(role)):
                continue
            flag = format_column_flag(role, self.names[indices[0]] if indices else "")
            alternative = f", or pass {flag} {NONE}" if role == self.schema.optional_role and not indices else ""
            remedy = f"Name the right one with {flag}{alternative}."
            if user_name != NONE and not user_name.isdecimal() and not self._is_chosen(role):
                raise InputError(f"no column is {user_name!r}. {columns} {remedy}")
            if indices:
                candidates = " or ".join(quote_excerpt(self.names[index]) for index in indices)
                raise AmbiguousError(f"the {description} could be {candidates}. {columns} {remedy}")
            raise InputError(f"no column has a usual name for the {description}. {columns} {remedy}")

    def _is_required(self, role: str) -> bool:
        if role != self.schema.optional_role:
            return role in self.schema.required_roles
        # Columns that could be grades are checked on the whole table, by `LabelAudit`.
        if role == "grade" or self.schema.user_columns.get(role) == NONE:
            return False
        queries = self.samples.get(self._get_name("query"), [])  # A query may have several rows, a document only one.
        columns = map(self._get_values, self._list_unread_indices())
        return any(_could_identify(values, queries or range(len(values))) for values in columns)

    def _could_identify_documents(self, index: int, row_ids: list[Any]) -> bool:
        name, cells = self.names[index], [convert_to_text(value) for value in self._get_values(index)]
        if has_any_word(name, words.RANK_WORDS | words.JUDGMENT_WORDS) or any(map(DATE.fullmatch, cells)):
            return False
        if get_head_word(name) in ("url", "link", "path", "file", "filename", "product", "page"):
            numbers = [
                parse_number(convert_to_text(row_id)) for row_id in row_ids
            ]  # Filtered rows leave gaps in their numbers.
            return len(numbers) > 1 and all(first < second for first, second in pairwise(numbers))
        is_token = all(re.fullmatch(r"\S+", cell) and not re.fullmatch(r"-?\d*\.\d+", cell) for cell in cells)
        is_plausible = is_token and not has_any_word(name, words.METADATA_WORDS)
        return (
            is_plausible
            and len({*cells}) > min(len(cells) / 2, 11)
            and all(map(str.isdecimal, map(convert_to_text, row_ids)))
        )

    def _contains_splits(self, index: int) -> bool:
        name, cells = self.names[index], {convert_to_text(value).strip() for value in self._get_values(index)} - {""}
        if parse_split(name) and are_binary(cells):  # Such as is_test, but not is_valid.
            return not has_any_word(name, frozenset({"valid", "val", "eval", "evaluation"}))
        splits = {*map(parse_split, cells)}
        return all(splits) and len(splits) > (0 if get_head_word(name) in _SPLIT_WORDS else 1)

    def _contains_questions(self, index: int) -> bool:
        name, values = self.names[index], self._get_values(index)
        if len(words.split_words(name)) > 2 and has_any_word(name, words.QUERY_WORDS) and is_prose(values):
            return not has_any_word(name, words.ANSWER_WORDS)
        return 2 * sum(isinstance(value, str) and value.endswith(("?", "？", "؟")) for value in values) > len(values)

    def _contains_texts(self, index: int) -> bool:
        return len({*collect_texts(self._get_values(index))}) > 2 or is_prose(self._get_values(index))

    def _assign_role(self, role: str, indices: list[int]) -> None:
        if indices:
            self.matches[role] = indices

    def _is_unassigned(self, role: str) -> bool:
        user_name = self.schema.user_columns.get(role)
        return role in self.schema.names and role not in self.matches and user_name not in (NONE, *self.samples)

    def _is_chosen(self, role: str) -> bool:
        name = self._get_name(role)
        return role in self.schema.user_columns and normalize_name(self.schema.user_columns[role]) in (
            normalize_name(name),
            name.removeprefix("column "),
        )

    def _is_inferred(self, role: str) -> bool:
        return role in self.matches and not self.schema.is_usual_name(self._get_name(role), role)

    def _get_name(self, role: str) -> str:
        return self.names[self.matches[role][0]] if role in self.matches else ""

    def _get_values(self, index: int) -> list[Any]:
        return self.samples.get(self.names[index], [])

    def _list_unread_indices(self) -> list[int]:
        assigned = {index for indices in self.matches.values() for index in indices}
        names = enumerate(self.names)
        return [index for index, name in names if index not in assigned and not self.schema.is_ignored(name)]


def _names_other_document(name: str) -> bool:
    """Return whether `name` is like evidence, source_text or answer_2."""
    is_numbered = get_head_word(name) in _TEXT_WORDS and words.split_words(name)[-1].isdecimal()
    return is_numbered or has_any_word(name, words.PASSAGE_WORDS | {"source", "excerpt", "article"})


def _are_distinct(values: list[Any]) -> bool:
    return len({*map(convert_to_text, values)}) == len(values)


def _could_identify(values: list[Any], row_keys: Sequence[Any]) -> bool:
    """Return whether `values` are tokens that correspond one-to-one with `row_keys`."""
    cells, keys = [convert_to_text(value) for value in values], [convert_to_text(key) for key in row_keys]
    are_tokens = all(re.fullmatch(r"[^\s\[{]+", cell) and not DATE.fullmatch(cell) for cell in cells)
    return are_tokens and len({*cells}) == len({*zip(cells, keys, strict=False)}) == len({*keys})
