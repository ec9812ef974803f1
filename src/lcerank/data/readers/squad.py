"""SQuAD 1.1 and 2.0: articles of paragraphs with questions, or Hugging Face's one record per question."""

from collections.abc import Iterator, Mapping
from typing import Any

from lcerank.data.readers.columns import ColumnSchema


def is_squad(record: Mapping[str, Any]) -> bool:
    match record:
        case {"paragraphs": [{"qas": _}, *_]} | {"context": _, "qas": _}:
            return True
        case {"context": str(), "question": _, "answers": {"text": _, "answer_start": _}}:
            return True
    return False


def flatten_record(record: Mapping[str, Any], schema: ColumnSchema) -> Iterator[dict[str, Any]]:
    """Yield one row per question. Its paragraph has grade 1, or 0 if the question is unanswerable from it."""
    if "question" in record:
        if schema.kind in ("documents", "queries"):
            yield dict(record)
            return
        fields = {name: value for name, value in record.items() if name not in ("id", "answers", "is_impossible")}
        yield fields | {"question_id": record.get("id"), "grade": int(len(record["answers"]["text"]) > 0)}
        return
    for paragraph in record.get("paragraphs", [record]):
        document = {"title": record.get("title"), "context": paragraph["context"]}
        if schema.kind == "documents":
            yield document
            continue
        for question in paragraph["qas"]:
            # A hidden test set has no `answers` key. SQuAD 2.0 has an empty list beside `is_impossible`.
            is_answerable = not question.get("is_impossible") and question.get("answers") != []
            query = {"question_id": question.get("id"), "question": question["question"]}
            yield query if schema.kind == "queries" else query | document | {"grade": int(is_answerable)}
