"""Cells from a sheet or a delimited file, as rows with named columns."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from statistics import fmean

from lcerank.data.readers import column_names as words
from lcerank.data.readers.cells import DATE, MISSING_VALUES, NUMBER, SPREADSHEET_ERRORS, is_prose
from lcerank.data.readers.columns import ColumnSchema, Header, Roles, Rows
from lcerank.data.readers.grades import is_grade_word
from lcerank.data.readers.roles import format_column_flag
from lcerank.data.readers.text_files import quote_excerpt
from lcerank.errors import InputError
from lcerank.progress import log_message

NumberedRow = tuple[int, list[str]]

HEADER_SEARCH_ROWS = 30  # The rows that are searched for a header, and that show what each column holds.

_URL = re.compile(r"\w+://|www\.|/")
_ID_SEPARATOR = re.compile(r"[\s,;:|]")  # May separate an id from a query in a file without tabs.
_ROLE_WORDS = words.QUERY_WORDS | words.ANSWER_WORDS | words.PASSAGE_WORDS | {"text", "id", "title", "label"}
_SENTENCE_ENDS = tuple(".?!。？")
_TYPE_WORDS = words.make_word_set("string str int integer float number numeric datetime date bool boolean varchar")
_SURVEY_SUBHEADER = re.compile(r'\{"ImportId":.*|(Open-Ended )?Response')  # Qualtrics and SurveyMonkey.
_ITERATION = re.compile(r"Q?\d{1,2}(\.\d+)?")  # TREC's column 2: an iteration, a judging round or a subtopic.


def find_header(head: Sequence[list[str]], schema: ColumnSchema) -> int | None:
    """Return the index in `head` of the header: a row that names every needed column, or the first wide row."""
    for index, cells in enumerate(head):
        if schema.has_required_columns(cells):
            return index
    if not head:
        return None
    index = next((index for index, cells in enumerate(head) if _count_filled_cells(cells) > 1), 0)
    cells, rows_below = _trim_cells(head[index]), head[index + 1 :]
    if schema.options.header == "no":
        return None
    if any(map(NUMBER.fullmatch, cells)):
        numbers = [str(number) for number in range(len(cells) + 1)]  # From 0, as pandas names columns, or from 1.
        return index if len(cells) > 1 and cells in (numbers[:-1], numbers[1:]) and schema.has_text else None
    if schema.options.header == "yes" or _differs_from_data(cells, rows_below):
        return index
    names_all_roles = len(cells) > 1 and schema.match_names(cells).keys() >= {*schema.required_roles}
    has_known_name = any(schema.is_known_name(cell) and not is_grade_word(cell) for cell in cells)
    return index if names_all_roles or (has_known_name and not _are_ids(cells[:1])) else None


def _differs_from_data(cells: list[str], rows_below: Sequence[list[str]]) -> bool:
    """Return whether the row `cells` is unlike `rows_below` in a way that one row of data would not be."""
    if len(cells) < 2 or len(rows_below) < 2:
        return False
    columns = [[row[index] for row in rows_below if index < len(row) and row[index]] for index in range(len(cells))]
    pairs = [(cell, column) for cell, column in zip(cells, columns, strict=True) if cell and len(column) > 1]
    for cell, column in pairs:
        if _is_name_above_typed_values(cell, column):
            return True
    if len(pairs) < 2 or _are_ids(cells[:1]):
        return False
    # A form's header asks a question in every column, and a row of data does not.
    if all(cell.endswith(("?", ":")) for cell in cells):
        return not all(any(value.endswith(("?", ":")) for value in column) for _, column in pairs)
    return all(
        (not cell.endswith(_SENTENCE_ENDS) and all(value.endswith(_SENTENCE_ENDS) for value in column))
        or (len(cell.split()) == 1 and cell.isascii() and all(len(value.split()) > 3 for value in column))
        or (words.has_any_word(cell, _ROLE_WORDS) and not any(words.has_any_word(v, _ROLE_WORDS) for v in column))
        for cell, column in pairs
    )


def _is_name_above_typed_values(cell: str, column: list[str]) -> bool:
    """Return whether `column` holds only numbers or dates, and `cell` is a text that could not be one of its values."""
    is_typed = len(column) > 1 and all(NUMBER.fullmatch(value) or DATE.fullmatch(value) for value in column)
    return is_typed and not (cell in MISSING_VALUES or DATE.fullmatch(cell) or is_grade_word(cell) or _are_ids([cell]))


def _could_be_data(names: Sequence[str], schema: ColumnSchema) -> bool:
    """Return whether the inferred header `names` has phrases that could be the texts of a first record."""
    user_names = {words.normalize_name(name) for name in schema.user_columns.values() if not name.isdecimal()}
    if schema.has_required_columns(names) or not user_names.isdisjoint(map(words.normalize_name, names)):
        return False
    phrases = [name for name in names if " " in name and not re.fullmatch(r"column \d+", name)]
    if not any(
        words.has_any_word(name, _ROLE_WORDS) or words.is_metadata_name(name) or schema.is_known_name(name)
        for name in names
    ):
        return bool(phrases) or any(name.endswith(_SENTENCE_ENDS) for name in names)
    # A form's header has long names too, but they are prompts: questions, or instructions that name a role.
    return any(
        name.endswith((".", "!")) or not (name.endswith(("?", ":")) or words.has_any_word(name, _ROLE_WORDS))
        for name in phrases
        if len(name.split()) > 3
    )


def _could_be_second_header(names: Sequence[str], cells: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether `cells`, the row below the header `names`, describes the columns and is unlike `rows_below`."""

    def is_description(cell: str) -> bool:
        is_name = len(cell.split()) <= 4 and words.get_head_word(cell) in _ROLE_WORDS | _TYPE_WORDS
        return is_name or cell.endswith(("?", ":"))

    def is_description_row(row: list[str]) -> bool:
        return _count_filled_cells(row) > 1 and all(map(is_description, filter(None, row)))

    if len(rows_below) < 2 or cells[: len(names)] == list(names):
        return False
    mismatch_count = 0
    for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
        if _is_name_above_typed_values(cell, [row[index] for row in rows_below if index < len(row) and row[index]]):
            mismatch_count += 1
            if mismatch_count > 1 or words.has_any_word(cell, _TYPE_WORDS | {*words.split_words(name)}):
                return True
    return is_description_row(cells) and not any(map(is_description_row, rows_below))


def _remove_extra_headers(location: str, head: list[NumberedRow], header_index: int, schema: ColumnSchema) -> None:
    """Remove a survey export's additional header rows from `head`, and refuse a header that is ambiguous."""
    (header_line, names), start = head[header_index], header_index + 1
    for index, (number, cells) in enumerate(head[start : start + 2], start):
        if _count_filled_cells(cells) > 1 and all(map(_SURVEY_SUBHEADER.fullmatch, filter(None, cells))):
            log_message(f"{location} {number}: the header continues through this row, and the data starts below it.")
            del head[start : index + 1]
            return
    if schema.options.header is not None or not schema.has_text:
        return
    if _could_be_data(names, schema):
        raise InputError(
            f"{location} {header_line}: {quote_excerpt(', '.join(names))} could be a header or data. If it is a "
            "header, pass --header yes; if it is data, pass --header no."
        )
    for number, cells in head[start : start + 1]:
        has_survey_cell = "Open-Ended Response" in cells
        if has_survey_cell or _could_be_second_header(names, cells, [row for _, row in head[start + 1 :]]):
            raise InputError(
                f"{location} {number}: {quote_excerpt(', '.join(cells))} could be a second header row. If it is, "
                "delete it; if it is data, pass --header yes."
            )


def read_grid_rows(location: str, lines: Iterator[NumberedRow], schema: ColumnSchema, expects_header: bool) -> Rows:
    """Yield the rows of `lines`, whose cells are trimmed and not all empty.

    `location` precedes a row number in messages, as in "a.csv, line 3". `expects_header` says that the format is a
    spreadsheet's, which usually has a header and may have error cells.
    """
    head = list(islice(lines, HEADER_SEARCH_ROWS))
    if not head:
        return
    header_index = find_header([cells for _, cells in head], schema)
    header = None
    names: tuple[str, ...]
    if header_index is None:
        names = _infer_roles(location, head, schema, expects_header)
    else:
        names = _read_header(location, head, header_index)
        _remove_extra_headers(location, head, header_index, schema)
        has_numbers = _get_column_numbers(schema) and not schema.has_required_columns(names)
        if (has_numbers or all(map(str.isdecimal, names))) and head[header_index + 1 :]:
            names = _infer_roles(location, head[header_index + 1 :], schema, False)
        header = head[header_index][1][: len(names)]
    column_count, has_error_cells = len(names), expects_header or schema.kind != "documents"
    for number, cells in chain(head[header_index or 0 :], lines):
        if len(cells) != column_count and (len(cells) < column_count or any(cells[column_count:])):
            raise InputError(
                f"{location} {number}: {quote_excerpt(cells[0])} starts a row of {len(cells)} where there are "
                f"{column_count} columns. Put quotes around a text that contains a separator or a line break."
            )
        if header is None or cells[:column_count] != header:  # Concatenated files repeat the header.
            if has_error_cells and not SPREADSHEET_ERRORS.isdisjoint(cells):
                cells = ["" if cell in SPREADSHEET_ERRORS else cell for cell in cells]
            yield number, names, cells


def _count_filled_cells(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _trim_cells(cells: list[str]) -> list[str]:
    return cells[: max(index for index, cell in enumerate(cells) if cell) + 1]


def _read_header(location: str, head: list[NumberedRow], header_index: int) -> Header:
    header_line, header_cells = head[header_index]
    names = header_cells[: max(len(_trim_cells(cells)) for _, cells in head[header_index:])]
    for number, cells in head[:header_index]:
        text = quote_excerpt(" ".join(cells))
        if _count_filled_cells(cells) >= max(_count_filled_cells(names), 2):
            raise InputError(f"{location} {number}: {text} is above the header, at {header_line}. Delete or move it.")
        log_message(f"{location} {number}: {text} is a title above the header, and is left out.")
    for index, name in enumerate(names):
        if not name and any(cells[index] for _, cells in head[header_index:] if index < len(cells)):
            names[index] = f"column {index + 1}" if index else "index"  # pandas does not name its index.
    header = Header(names)
    header.line_number = header_line
    return header


def _get_column_numbers(schema: ColumnSchema) -> dict[str, int]:
    """Return the index of each column that the user selected by number.

    The numbers of ids are meant for the corpus and the queries, and apply to qrels only with a number for the grade.
    """
    indices = {role: int(name) - 1 for role, name in schema.user_columns.items() if name.isdecimal()}
    if schema.kind == "qrels" and "grade" in indices:
        return {"query_id": 0, "id": 1} | indices
    return indices if schema.has_text else {}


def _infer_roles(location: str, head: list[NumberedRow], schema: ColumnSchema, expects_header: bool) -> Roles:
    """Return the roles in a file without names: by the user's numbers, or in a usual order that the cells confirm."""
    (number, first_row), column_count = head[0], max(len(_trim_cells(cells)) for _, cells in head)
    rows = [cells for _, cells in head]
    indices = _get_column_numbers(schema)
    if indices.keys() == {"grade"} and column_count > 2:  # The other columns are in the usual order.
        indices |= zip(
            schema.required_roles, (index for index in range(column_count) if index != indices["grade"]), strict=False
        )
    if indices:
        roles = _assign_numbered_roles(indices, column_count, schema)
        problem = None if roles else "does not have the columns selected by number, or lacks a number for one."
    else:
        roles = _select_default_order(first_row if column_count > 1 else first_row[:1], rows, schema)
        problem = _find_role_conflict(roles, rows, schema, expects_header)
    if problem:
        cells = ", ".join(map(quote_excerpt, first_row[:30]))
        flags = " and ".join(map(format_column_flag, schema.required_roles))
        remedy = f"name the columns with {flags}{' (by number, if there is no header)' * (schema.kind != 'results')}"
        raise InputError(f"{location} {number}: the first row ({cells}) {problem} Use {schema.expected}, or {remedy}.")
    return Roles(roles)


def _assign_numbered_roles(indices: dict[str, int], column_count: int, schema: ColumnSchema) -> list[str]:
    roles = {index: role for role, index in indices.items() if 0 <= index < column_count}
    missing_roles = [role for role in schema.required_roles if role not in indices]
    free_indices = [index for index in range(column_count) if index not in roles]
    if len(roles) < len(indices) or (missing_roles and not len(missing_roles) == len(free_indices) == 1):
        return []
    roles |= zip(free_indices, missing_roles, strict=False)
    return [roles.get(index, "") for index in range(column_count)]


def _select_default_order(first_row: list[str], rows: list[list[str]], schema: ColumnSchema) -> list[str]:
    def matches_cells(role: str, index: int) -> bool:
        if role == "url":
            return bool(_URL.match(first_row[index]))
        column = [row[index] for row in rows if index < len(row) and row[index]]
        # In triples, one row's negative is often another's positive.
        is_scale = are_grades(column) and {*column}.isdisjoint(row[index - 1] for row in rows if index <= len(row))
        return role == "grade" and (bool(NUMBER.fullmatch(first_row[index])) or is_scale)

    orders = [
        order for order in schema.headerless_orders if len(_trim_cells(first_row)) <= len(order) <= len(first_row)
    ]
    # If the cell count is ambiguous, a column of URLs or of grades determines the layout.
    confirmed = [order for order in orders if any(map(matches_cells, order, range(len(order))))]
    untyped = [order for order in orders if {"url", "grade"}.isdisjoint(order)]
    return list((confirmed or untyped or orders or [()])[0])


def are_grades(cells: Sequence[str]) -> bool:
    """Return whether `cells` are a few short values that repeat, or the words or numbers of a relevance scale."""
    values = set(cells)
    if len(values) > 1 and all(is_grade_word(cell) or re.fullmatch(r"-?\d|10", cell) for cell in values):
        return True
    return 1 < len(values) <= min(5, len(cells) / 3) and all(len(cell.split()) <= 3 for cell in values)


def find_qrels_conflict(query_ids: Sequence[str], iterations: Sequence[str], document_ids: Sequence[str]) -> str | None:
    """Return why columns 2 and 3 of four may not be TREC's iteration and document id, or None."""

    def repeats_within_query(cells: Sequence[str]) -> bool:
        return len({*zip(query_ids, cells, strict=False)}) < len(cells)

    distinct_iterations, distinct_ids = {"0" if cell == "Q0" else cell for cell in iterations}, {*document_ids}
    if len(distinct_iterations) < 2:
        return None
    if not all(map(_ITERATION.fullmatch, distinct_iterations)):
        is_ambiguous = len(distinct_iterations) >= len(distinct_ids) or are_grades(document_ids)
    elif all(re.fullmatch(r"-?\d([.,]\d+)?|10", cell) or (cell[1:] and is_grade_word(cell)) for cell in distinct_ids):
        # Column 3 could hold grades, unless it identifies each query's rows and column 2 does not.
        is_ambiguous = repeats_within_query(document_ids) or not repeats_within_query(iterations)
    else:
        could_be_words = are_grades(document_ids) and not _are_ids([*distinct_ids])
        is_ambiguous = could_be_words and repeats_within_query(document_ids) and not repeats_within_query(iterations)
    if is_ambiguous:
        return (
            "has four columns, but column 2 looks like document ids, where TREC qrels (query 0 document grade) have a "
            "constant or a round number. If the columns are query, document and grade, pass --grade-column 3; if they "
            "are TREC's, pass --id-column 3 --grade-column 4."
        )
    return None


def _find_role_conflict(
    roles: list[str], rows: list[list[str]], schema: ColumnSchema, expects_header: bool
) -> str | None:
    """Return why the columns of `rows` may not have these `roles`, or None."""
    if not roles:
        return f"is not a known header, and {len(rows[0])} is not a usual number of columns."
    if _count_filled_cells(rows[0]) == 1 < len(roles):
        return "has one cell filled. If it is a title, delete it."
    columns = {role: [row[i] for row in rows if i < len(row) and row[i]] for i, role in enumerate(roles)}
    first_column, texts = columns[roles[0]], columns.get("text") or columns.get("query")
    if texts and schema.options.header is None and _could_be_header(rows, expects_header):
        return "looks like a header, with names that are not known. If it is data, pass --header no."
    if len(roles) == 1 and any(all(mark in cell for cell in first_column) for mark in ",;|"):
        return "and those below it may have several columns. If so, end the file's name in .csv; if not, add a header."
    prefixes = [_ID_SEPARATOR.split(cell, maxsplit=1)[0] for cell in first_column] if len(roles) == 1 else first_column
    if roles[0] == "query" and _are_ids(prefixes):
        return "starts with an id where a query's text should be."
    if not all(map(_URL.match, columns.get("url", [])[:1])):
        return "does not have MS MARCO's columns: id, url, title and body."
    if texts and (negatives := columns.get("negative")) and is_prose(texts):
        are_repeated = len({*negatives}) <= min(5, len(negatives) / 4, len({*texts}) / 4)
        if are_repeated or all(_URL.match(cell) or DATE.fullmatch(cell) for cell in negatives):
            return "has a third column that holds neither grades nor negatives."
    if first_column and texts and _are_swapped(first_column, texts, roles[0] == "query"):
        return "seems to have its columns the other way round, with the text first."
    if schema.kind == "qrels" and "" in columns:
        return find_qrels_conflict(first_column, columns[""], columns["id"])
    return None


def _could_be_header(rows: list[list[str]], expects_header: bool) -> bool:
    first_row, rows_below = _trim_cells(rows[0]), rows[1:]
    if any(NUMBER.fullmatch(cell) or len(cell.split()) > 3 or len(cell) > 40 for cell in first_row):
        return False
    if _are_ids(first_row[:1]):
        return len({cell.rstrip("0123456789") for cell in first_row}) == 1  # Such as col1 and col2.
    is_unlike = _are_ids([row[0] for row in rows_below]) or all(len(row[-1].split()) > 6 for row in rows_below)
    return expects_header or (len(rows_below) > 1 and is_unlike)


def _are_ids(cells: list[str]) -> bool:
    return all(re.fullmatch(r"[!-~]*", cell) and re.search(r"\d", cell) for cell in cells)


def _are_swapped(first_column: list[str], texts: list[str], starts_with_query: bool) -> bool:
    def count_mean_words(cells: list[str]) -> float:
        return fmean(len(cell.split()) for cell in cells)

    is_longer = fmean(map(len, first_column)) > 2 * fmean(map(len, texts))
    if starts_with_query:
        if all(text.endswith("?") for text in texts) and all(cell.endswith(".") for cell in first_column):
            return True
        return is_longer and count_mean_words(first_column) > 20
    if _are_ids(first_column):
        return False
    text_words = count_mean_words(texts)
    return _are_ids(texts) or count_mean_words(first_column) > text_words or (is_longer and text_words == 1)
