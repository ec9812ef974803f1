"""The kinds of table, the roles of their columns, and the usual column names for each role."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from lcerank.config.data import Columns, ReadOptions
from lcerank.data.readers import column_names
from lcerank.data.readers.column_names import normalize_name, singularize, split_words

Row = tuple[int, tuple[str, ...], Sequence[Any]]  # A line or row number, the column names, and the values.
Rows = Iterator[Row]

NONE = "none"  # As the user's column name for a role: no column has the role.

_MAX_NAME_WORDS = 5
_NOT_POSITIVE = column_names.QUERY_WORDS | column_names.NEGATIVE_WORDS | column_names.PREDICTION_WORDS
# A qualified name, such as question_title or user_id, does not have the role if it has one of these words.
_EXCLUDED_QUALIFIERS = {
    "text": _NOT_POSITIVE | {"user", "customer", "error", "label", "num", "n"},
    "title": _NOT_POSITIVE | (column_names.METADATA_WORDS - {"product", "page"}),
    "id": _NOT_POSITIVE
    | (column_names.METADATA_WORDS - {"product", "page", "file", "source"})
    | column_names.JUDGMENT_WORDS - {"relevant", "correct"}
    | {"parent", "row", "record", "annotation", "pair", "task", "request", "run", "case", "trace"},
    "grade": column_names.PREDICTION_WORDS
    | column_names.NEGATIVE_WORDS
    | column_names.METADATA_WORDS - {"annotator", "rater", "judge", "user"},
}


class Roles(tuple[str, ...]):
    """Column names that are already roles, because the format has no names of its own. "" is an unread column."""


class Header(tuple[str, ...]):
    """Column names from the row `line_number` of a sheet or a delimited file."""

    line_number: int


@dataclass(frozen=True)
class ColumnSchema:
    """The columns of one kind of table.

    `names` has the usual names for each role, in tiers: the first tier that matches a column wins. "*_title" matches
    a qualified name such as product_title. Of the `required_roles`, `optional_role` may be absent if no unread column
    could have it. `headerless_orders` are the roles in a file without a header, and `mapping_roles` those in nested
    dictionaries.
    """

    kind: str
    expected: str
    names: dict[str, tuple[str, ...]]
    required_roles: tuple[str, ...]
    headerless_orders: tuple[tuple[str, ...], ...]
    mapping_roles: tuple[str, ...]
    optional_role: str | None = None
    options: ReadOptions = field(default_factory=ReadOptions)

    def apply_options(self, columns: Columns | None) -> ColumnSchema:
        return replace(self, options=ReadOptions.convert(columns))

    @cached_property
    def user_columns(self) -> dict[str, str]:
        """The user's column name or number for each role of this schema."""
        return {role: str(name) for role, name in (self.options.columns or {}).items() if role in self.names}

    @property
    def has_text(self) -> bool:
        """Whether the table holds documents or queries, and not only their ids."""
        return "text" in self.names or "query" in self.names

    @cached_property
    def _usual_names(self) -> set[str]:
        names = " ".join(tier for tiers in self.names.values() for tier in tiers).split()
        return {normalize_name(name) for name in names if not name.startswith("*")}

    def is_known_name(self, name: str) -> bool:
        """Return whether `name` is a usual name, its plural, or a user-specified name."""
        user_names = {normalize_name(name) for name in self.user_columns.values() if not name.isdecimal()}
        return normalize_name(name) in user_names or not self._usual_names.isdisjoint(
            (normalize_name(name), singularize(normalize_name(name)))
        )

    def is_usual_name(self, name: str, role: str) -> bool:
        """Return whether `name` is exactly a usual name for `role`, or its user-specified name."""
        names = [*" ".join(self.names[role]).split(), self.user_columns.get(role, "*")]
        return normalize_name(name) in {normalize_name(name) for name in names if not name.startswith("*")}

    def is_ignored(self, name: str) -> bool:
        return normalize_name(name) in map(normalize_name, self.options.ignore_columns or ())

    def has_required_columns(self, names: Sequence[str]) -> bool:
        """Return whether `names` has a known name for every needed role."""
        return self.match_names([name for name in names if self.is_known_name(name)]).keys() >= {*self.required_roles}

    def match_names(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Return the indices of the candidate columns for each role, from their `names` alone."""
        free = {index: name for index, name in enumerate(names) if not self.is_ignored(name)}
        matches: dict[str, list[int]] = {}

        def assign_role(role: str, indices: list[int]) -> None:
            if indices and role not in matches:
                matches[role] = indices
                for index in indices:
                    del free[index]

        for role, user_name in self.user_columns.items():
            assign_role(role, [index for index in free if free[index].strip().removeprefix("column ") == user_name])
            assign_role(
                role, [index for index in free if normalize_name(free[index]) == normalize_name(user_name) != ""]
            )
        for role, tiers in self.names.items():
            for tier in tiers if self.user_columns.get(role) != NONE else ():
                usual_names = {normalize_name(name) for name in tier.split() if not name.startswith("*")}
                suffixes = [split_words(name) for name in tier.split() if name.startswith("*")]
                assign_role(role, [index for index in free if normalize_name(free[index]) in usual_names])
                assign_role(role, [index for index in free if singularize(normalize_name(free[index])) in usual_names])
                assign_role(role, [index for index in free if self._has_suffix(free[index], suffixes, role)])
        return matches

    def _has_suffix(self, name: str, suffixes: list[tuple[str, ...]], role: str) -> bool:
        if not suffixes or self.is_known_name(name) or len(words := split_words(name)) > _MAX_NAME_WORDS:
            return False
        if words == ("id",):  # Without a qualifier it may identify the row or the query.
            return False
        excluded = _EXCLUDED_QUALIFIERS.get(role, column_names.PREDICTION_WORDS)
        return any(
            words[-len(suffix) :] == suffix and excluded.isdisjoint(words[: -len(suffix)]) for suffix in suffixes
        )


_DOCUMENT_IDS = "doc_id document_id docno pid passage_id corpus_id"
_OTHER_IDS = "sku asin *_id *_uid *_sku"
_QUERY_IDS = "query_id qid question_id topic_id"
_TEXTS = "text contents content body passage document doc page_content doc_text document_text passage_text"
_QUALIFIED_TEXTS = "*_text *_content *_body *_passage *_document *_context *_answer *_response *_reply"
_SUMMARIES = "*_description *_abstract overview summary snippet"
_QUERIES = "query question query_text question_text anchor qry search_term"
_OTHER_QUERIES = "user_input search_keyword *_query *_question *_query_text *_question_text *_search_term"
_TITLES = ("title", "doc_title document_title heading headline", "name", "*_title product_name item_name")
_SPLITS = ("split", "data_split dataset_split")
AMBIGUOUS_GRADES = "score rating"  # Also the names of a retriever's score and a product's stars.
_GRADES = (
    "grade relevance rel label judgment judgement relevance_grade relevance_score is_relevant",
    "*_label *_relevance *_judgment *_judgement *_relevance_score *_relevance_grade",
    AMBIGUOUS_GRADES,
    "relevant",
    "correct similar match is_duplicate *_is_correct *_is_selected *_is_similar *_is_match *_is_positive",
    "*_rating *_grade",
)

DOCUMENTS = ColumnSchema(
    kind="documents",
    expected='a table with the columns "id" and "text", TREC SGML, or a directory of text files',
    names={
        "id": ("_id", "id", "chunk_id", _DOCUMENT_IDS, _OTHER_IDS),
        "text": (_TEXTS, "chunk_text answer context abstract", "description chunk", _QUALIFIED_TEXTS, _SUMMARIES),
        "title": _TITLES,
        "url": ("url",),
        "parent": ("parent parent_id parent_doc_id", "doc_id document_id"),
    },
    required_roles=("id", "text"),
    headerless_orders=(("id", "text"), ("id", "url", "title", "text")),
    mapping_roles=("id", "text"),
    optional_role="id",
)
QUERIES = ColumnSchema(
    kind="queries",
    expected='a table with the columns "id" and "text", or TREC topics',
    names={
        "query_id": ("_id", _QUERY_IDS, "id"),
        "query": (_QUERIES, "text contents", "title", _OTHER_QUERIES),
        "split": _SPLITS,
    },
    required_roles=("query_id", "query"),
    headerless_orders=(("query_id", "query"), ("query",)),
    mapping_roles=("query_id", "query"),
    optional_role="query_id",
)
_ID_PAIR = {
    "query_id": (_QUERY_IDS, "query topic question q", f"{_QUERIES} *_query_id *_question_id", _OTHER_QUERIES),
    "id": (_DOCUMENT_IDS, "document doc passage", "relevant_doc relevant_document", _OTHER_IDS, "id"),
}
QRELS = ColumnSchema(
    kind="qrels",
    expected="TREC qrels (query 0 document grade), or a table of query id, document id and grade",
    names=_ID_PAIR | {"grade": _GRADES, "split": _SPLITS},
    required_roles=("query_id", "id", "grade"),
    headerless_orders=(("query_id", "id", "grade"), ("query_id", "", "id", "grade")),
    mapping_roles=("query_id", "id", "grade"),
    optional_role="grade",
)
RESULTS = ColumnSchema(
    kind="results",
    expected="a TREC run (query Q0 document rank score tag) or an MS MARCO ranking (query document rank)",
    names=_ID_PAIR | {"score": ("score",), "rank": ("rank",)},
    required_roles=("query_id", "id"),
    headerless_orders=(("query_id", "id", "rank_or_score"), ("query_id", "", "id", "rank", "score", "")),
    mapping_roles=("query_id", "id", "score"),
)
EXAMPLES = ColumnSchema(
    kind="examples",
    expected='a table of "query" and "text", perhaps with "grade", or of "query", "pos" and "neg"',
    names={
        "query": (_QUERIES, _OTHER_QUERIES, "prompt question1 sentence1 text1 sentence_a text_a"),
        "text": (
            "pos positive positives positive_passages relevant_text relevant_passage relevant_document",
            "positive_ctx positive_context reference_context relevant_doc ground_truth_context",
            f"{_TEXTS} answer context response",
            "description abstract",
            f"{_QUALIFIED_TEXTS} chosen question2 sentence2 text2 sentence_b text_b",
            _SUMMARIES,
        ),
        "negative": ("neg negative negatives negative_passages hard_negative hard_negatives",),
        "grade": _GRADES,
        "query_id": (_QUERY_IDS,),
        "id": (_DOCUMENT_IDS, _OTHER_IDS),
        "title": _TITLES,
        "split": _SPLITS,
    },
    required_roles=("query", "text"),
    headerless_orders=(("query", "text"), ("query", "text", "grade"), ("query", "text", "negative")),
    mapping_roles=("query", "text"),
)
# The keys of an object in a list of documents.
LIST_ITEMS = ColumnSchema(
    kind="list items",
    expected='a text or {"text": …}',
    names={
        "id": (_DOCUMENT_IDS, "id _id"),
        "text": ("passage", "text", f"{_TEXTS} paragraph_text"),
        "title": _TITLES[:2],
        "grade": _GRADES,
    },
    required_roles=("text",),
    headerless_orders=(),
    mapping_roles=(),
)
