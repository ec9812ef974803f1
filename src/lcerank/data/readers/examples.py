"""One table that holds queries and their documents as text: pairs, graded pairs, triples, or lists of documents."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from lcerank.config.data import ReadOptions
from lcerank.data.readers.cells import LISTS, MISSING_VALUES
from lcerank.data.readers.column_names import POSITIVE_WORDS, has_any_word
from lcerank.data.readers.columns import EXAMPLES, LIST_ITEMS, NONE
from lcerank.data.readers.frames import NESTED, convert_to_text
from lcerank.data.readers.label_audit import LabelAudit, read_split
from lcerank.data.readers.records import Record, Records, Source
from lcerank.data.readers.roles import is_negative_column
from lcerank.data.readers.token_ids import TokenIds
from lcerank.errors import InputError

ID_PATTERN = re.compile(r"[\w.-]*\d", re.ASCII)

_TOKEN_IDS = re.compile(r"(?:[0-9]{1,9}+(?: |\Z))*+")


class _ListItem(NamedTuple):
    id: str
    title: str
    text: str
    fields: dict[str, Any]


class JudgedDocument(NamedTuple):
    """`id` is empty if the table has none. `grades` has one grade for each rater, and none if it is unjudged.

    `is_listed_negative` marks a document from a column of negatives. Those are mined, so any judgment overrules them.
    """

    id: str
    title: str
    text: str
    grades: list[int]
    is_listed_negative: bool = False

    def make_record(self, document_id: str) -> Record:
        return {"id": document_id, "text": self.text} | ({"title": self.title} if self.title else {})


class Example(NamedTuple):
    query_id: str  # Empty if the table has none.
    query: str
    split: str | None
    documents: list[JudgedDocument]


class Examples:
    """A table's rows, to be read once. In a table without grades, each text has the grade `relevance_level`."""

    def __init__(self, source: Source, options: ReadOptions, relevance_level: int = 1) -> None:
        self.records = Records(source, EXAMPLES, options, "The table")
        self._audit = LabelAudit(self.records, relevance_level)
        self._has_only_ids = True
        self._has_negatives = False
        self._match_item_keys = lru_cache(256)(LIST_ITEMS.apply_options(options).match_names)
        self._is_negative = lru_cache(1024)(self._is_negative_key)

    @property
    def has_inferred_ids(self) -> bool:
        """Whether the id column only has a name like product_id, and so might identify something else."""
        name = self.records.summary.roles.get("id")
        return name is not None and self.records.has_column_names and not self.records.schema.is_usual_name(name, "id")

    def __iter__(self) -> Iterator[Example]:
        summary, empty_count = self.records.summary, 0
        for record in self.records:
            # Generated questions are often listed beside their one passage.
            has_query_list = isinstance(record["query"], LISTS) and _are_queries_of_one_text(record)
            queries = [*record["query"]] if has_query_list else [record["query"]]
            record["query"] = queries[0]
            example = self._read_example(record)
            empty_count += not example.documents
            self._has_only_ids = self._has_only_ids and all(
                ID_PATTERN.fullmatch(item.text) for item in example.documents
            )
            if example.query.strip():  # A row with neither a query nor documents is a section heading.
                yield example
            for query in queries[1:]:
                yield example._replace(query=query.strip())
        if summary.row_count == empty_count:
            raise InputError(f"{self.records.name}: no row has a document's text. Use {EXAMPLES.expected}.")
        if empty_count:
            summary.add_note(
                f"{empty_count:,} of {summary.row_count:,} rows have no document's text, and are left out."
            )
        self._audit.check_table(self._has_negatives or self._has_positive_column())

    def require_texts(self) -> None:
        """Raise an `InputError` if the rows that were read name their documents only by id."""
        roles = self.records.summary.roles
        if self._has_only_ids or roles["text"] == roles.get("id"):
            raise InputError(
                f"{self.records.name} contains ids, not texts. Use {EXAMPLES.expected}; "
                "or pass the documents with --corpus."
            )

    def _has_positive_column(self) -> bool:
        return has_any_word(self.records.summary.roles["text"], POSITIVE_WORDS - {"reference", "expected"})

    def _is_negative_key(self, key: str) -> bool:
        schema, summary = self.records.schema, self.records.summary
        if key == "negative":
            return True
        if not is_negative_column(key) or schema.is_ignored(key) or schema.user_columns.get("negative") == NONE:
            return False
        summary.roles[f"negative ({key})"] = key
        summary.unread_columns = [name for name in summary.unread_columns if name != key]
        return True

    def _read_example(self, record: dict[str, Any]) -> Example:
        query_id, query = self._read_query(record["query"])
        documents = self._read_judged_documents(query, record)
        for key in [*filter(self._is_negative, record)]:
            self._has_negatives = True
            for item in _list_items(record.pop(key)):
                document_id, title, text, _ = self._read_item(item)
                documents.append(JudgedDocument(document_id, title, text, [0], True))
        self._audit.observe_columns(query, record)
        documents = [item for item in documents if item.text.strip() not in MISSING_VALUES or item.title.strip()]
        for document in documents:
            self._audit.count_grades(document.grades)
        if documents and not query.strip():
            raise self.records.create_error("the query is empty. Fill it in, or remove the row.")
        return Example(query_id or record.get("query_id", ""), query, read_split(record, self.records), documents)

    def _read_judged_documents(self, query: str, record: dict[str, Any]) -> list[JudgedDocument]:
        """Return the documents of the text column, with the ids, titles and grades in their own keys or beside them."""
        text, document_id, title = record["text"], record.get("id", ""), record.get("title", "")
        if type(text) is type(document_id) is type(title) is str:  # The common case, at a third of the cost.
            return [JudgedDocument(document_id, title, text, self._audit.read_grades(query, record, 1)[0])]
        items = [self._read_item(item) for item in _list_items(text)]
        ids, titles = (self._align_column(record, role, len(items)) for role in ("id", "title"))
        if any(item.fields for item in items) and not self._has_positive_column():  # Positives have retriever scores.
            self._lift_item_fields(record, [item.fields for item in items])
        if len(items) > 1 and not self._has_positive_column():
            keys = [{item.id or ids[index], item.title or titles[index], item.text} for index, item in enumerate(items)]
            self._audit.convert_references(record, keys)
        item_grades = self._audit.read_grades(query, record, len(items))
        return [
            JudgedDocument(item.id or document_id, item.title or title, item.text, grades)
            for item, document_id, title, grades in zip(items, ids, titles, item_grades, strict=True)
        ]

    def _lift_item_fields(self, record: dict[str, Any], item_fields: list[dict[str, Any]]) -> None:
        """Add each key of the listed documents' `item_fields` to `record`, as a column of lists."""
        summary = self.records.summary
        names = tuple(dict.fromkeys(name for fields in item_fields for name in fields))
        grade_names = [names[index] for index in self._match_item_keys(names).get("grade", [])]
        for name in names:
            values, column = [fields.get(name) for fields in item_fields], f"{summary.roles['text']}.{name}"
            if name in grade_names and summary.roles.setdefault("grade", column) == column:
                record["grade"] = values
                if name == self.records.schema.user_columns.get("grade"):
                    self.records.flag_errors["grade"] = None
            else:
                record[column if name in record or name in EXAMPLES.names else name] = values
                summary.unread_columns = [*dict.fromkeys([*summary.unread_columns, column])]

    def _align_column(self, record: dict[str, Any], role: str, document_count: int) -> list[str]:
        """Return each document's value of `role`. A single value does not describe a list of documents."""
        value = record.get(role, "")
        if not isinstance(value, NESTED):
            return [""] * document_count if isinstance(record["text"], NESTED) else [value]
        if not isinstance(value, LISTS) or len(value) != document_count:
            raise self.records.create_error(
                f"the {role} is a {type(value).__name__}. Provide one {role} for each document."
            )
        return [convert_to_text(item) for item in value]

    def _read_query(self, value: Any) -> tuple[str, str]:
        """Return the id and text of a query that is a text or an object."""
        if isinstance(value, str):
            return "", value.strip()
        fields = value if isinstance(value, Mapping) else {}
        query_id = convert_to_text(fields.get("qid", fields.get("query_id")))
        return query_id, self._read_text(fields.get("query", fields.get("text")), value, "query")

    def _read_item(self, value: Any) -> _ListItem:
        """Return the id, title, text and other fields of a document that is a text or an object."""
        if isinstance(value, str) or not isinstance(value, NESTED):
            return _ListItem("", "", convert_to_text(value), {})
        fields = {str(key): field for key, field in value.items()} if isinstance(value, Mapping) else {}
        names = tuple(fields)
        keys = {role: names[indices[0]] for role, indices in self._match_item_keys(names).items() if role != "grade"}
        document_id, title, text = (
            fields.pop(keys[role]) if role in keys else None for role in ("id", "title", "text")
        )
        return _ListItem(
            convert_to_text(document_id), convert_to_text(title), self._read_text(text, value, "passage"), fields
        )

    def _read_text(self, text: Any, parent: Any, key: str) -> str:
        """Return `text`, the value of `key` in the object `parent`, as a string or as token ids."""
        if text is None or isinstance(text, Mapping | bytes):
            raise self.records.create_error(f'expected a text or {{"{key}": …}}; got a {type(parent).__name__}.')
        if not isinstance(text, NESTED):
            return convert_to_text(text)
        token_ids = TokenIds(" ".join(map(str, text)))
        if not _TOKEN_IDS.fullmatch(token_ids):
            raise self.records.create_error(f'"{key}" is a list, but not of token ids. Use integers, or a text.')
        return token_ids


def _are_queries_of_one_text(record: dict[str, Any]) -> bool:
    """Return whether `record` lists query texts, with one document and no query id or grade that could differ."""
    are_texts = all(isinstance(query, str) and query.strip() and not query.isdecimal() for query in record["query"])
    is_one_pair = isinstance(record["text"], str) and record.keys().isdisjoint(("query_id", "grade"))
    return len(record["query"]) > 0 and are_texts and is_one_pair


def _list_items(value: Any) -> Any:
    return value if isinstance(value, LISTS) else [value]
