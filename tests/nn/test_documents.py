"""Documents in the forms that other tools produce."""

import datetime
import io
import sqlite3

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from models import TINY, compute_reference_scores

from lcerank import Reranker
from lcerank.errors import InputError
from lcerank.nn.documents import parse_document

QUERY, TITLE, BODY = "when to feed a sourdough starter", "Baking", "Feed the starter twice a day."
FIELDS = "title", "text"
TABLE = f"id,title,text,year\n1,{TITLE},{BODY},2019\n2,,{BODY},\n"


def read_text(document, fields=None):
    content, unread_fields = parse_document(document, FIELDS, fields)
    assert unread_fields == []
    return content if isinstance(content, str) else " ".join(filter(None, content.values()))


@pytest.fixture(scope="module")
def reranker():
    return Reranker.load(TINY, precision="fp32", device="cpu")


@pytest.mark.parametrize(
    "document",
    [
        {"title": TITLE, "content": BODY},
        {"Title": TITLE, "Body": BODY, "URL": "https://example.org/a", "author": "Head of the pastry kitchen"},
        {"title": TITLE, "text": "", "pageContent": BODY},
        {"title": TITLE, "text": BODY, "content": BODY},
        {"_index": "notes", "_id": "7", "_score": 1.5, "_source": {"title": TITLE, "body": BODY}, "sort": [1.5, "x"]},
        {"_id": "7", "fields": {"title": [TITLE], "text": [BODY]}, "highlight": {"text": [f"<em>{BODY}</em> " * 3]}},
        {"id": 3, "version": 1, "score": 0.2, "payload": {"page_content": BODY, "metadata": {"title": TITLE}}},
        {"id": "v1", "values": [0.1, 0.2], "metadata": {"title": TITLE, "text": BODY}},
        {"text": BODY, "metadata": {"title": TITLE, "text": "other", "summary": BODY * 5}},
        {"title": TITLE, "text": ["Feed the starter", None, "twice a day."]},
        {"title": TITLE, "paragraphs": np.array(["Feed the starter", "twice a day."])},
        {"title": {"rendered": TITLE}, "content": [{"type": "text", "text": BODY}]},
        {"title": {"label": TITLE}, "text": BODY},
        {"title": TITLE.encode(), "text": BODY.encode("utf-8-sig")},
        {"title": pa.scalar(TITLE), "text": np.str_(BODY), "author": {"title": "Dr."}},
        f"{TITLE} {BODY}".encode(),
    ],
    ids=lambda document: str(document)[:50],
)
def test_parse_document_reads_title_and_body(document):
    assert read_text(document) == f"{TITLE} {BODY}"


@pytest.mark.parametrize("missing", [None, np.nan, np.float32("nan"), pd.NA, pd.NaT, pa.scalar(None), []], ids=repr)
def test_parse_document_reads_missing_value_as_empty(missing):
    assert read_text({"title": missing, "text": BODY}) == BODY


@pytest.mark.parametrize(
    ("title", "expected"),
    [(0, "0"), (1984.0, "1984"), (np.int64(7), "7"), (2.5, "2.5"), (datetime.date(2020, 1, 2), "2020-01-02")],
)
def test_parse_document_formats_numbers_and_dates(title, expected):
    assert read_text({"title": title, "text": BODY}) == f"{expected} {BODY}"


@pytest.mark.parametrize("options", [{}, {"dtype_backend": "numpy_nullable"}, {"dtype_backend": "pyarrow"}])
def test_parse_document_reads_pandas_rows(options):
    frame = pd.read_csv(io.StringIO(TABLE), **options)
    for rows in frame.to_dict("records"), frame.itertuples(), (row for _, row in frame.iterrows()):
        assert list(map(read_text, rows)) == [f"{TITLE} {BODY}", BODY]


def test_parse_document_reads_sqlite_row():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    assert read_text(connection.execute("select null as title, ? as body", [BODY]).fetchone()) == BODY
    connection.close()


def test_parse_document_reads_langchain_document():
    documents = pytest.importorskip("langchain_core.documents")
    document = documents.Document(BODY, metadata={"title": TITLE, "source": "a b c d e.pdf"})
    assert read_text(document) == read_text(document.model_dump()) == f"{TITLE} {BODY}"


def test_parse_document_reads_llama_index_nodes():
    schema = pytest.importorskip("llama_index.core.schema")
    node = schema.TextNode(text=BODY, metadata={"title": TITLE})
    documents = (
        node,
        node.to_dict(),
        schema.NodeWithScore(node=node),
        schema.Document(text=BODY, metadata=node.metadata),
    )
    assert set(map(read_text, documents)) == {f"{TITLE} {BODY}"}


def test_parse_document_reads_haystack_document():
    document = pytest.importorskip("haystack").Document(content=BODY, meta={"title": TITLE})
    assert read_text(document) == read_text(document.to_dict()) == f"{TITLE} {BODY}"


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"title": TITLE, "inhalt": "Sauerteig"}, "'inhalt'"),
        ({"title": TITLE, "text": None, "description": BODY}, "'description'"),
        ({"text": TITLE, "details": {"steps": [BODY]}}, "'details'"),
        ({"text": "烘焙", "正文": "每天给酵种喂食两次并保持温暖"}, "'正文'"),
        ({"title": TITLE, "metadata": {"snippet": BODY}}, "'metadata.snippet'"),
        ({"title": TITLE, "source": BODY}, "'source'"),
        ({"text": TITLE, "content": BODY}, "'text' and 'content'"),
        ({"text": BODY.encode("utf-16")}, "not UTF-8"),
        ({"text": object()}, "not text"),
        ({"text": ["a"] * 30_000}, "over 5,000 items"),
        ({"id": "7"}, "available fields: id"),
        (("d7", BODY), "not tuple"),
        (np.nan, "not float"),
        (7, "not int"),
    ],
)
def test_parse_document_raises_when_text_would_be_lost(document, message):
    with pytest.raises(InputError, match=message):
        parse_document(document, FIELDS)


def test_parse_document_ignores_text_only_when_trained_fields_are_present():
    assert parse_document({"name": TITLE, "text": BODY}, ["name"]) == ({"name": TITLE}, [])
    with pytest.raises(InputError, match="'text'"):
        parse_document({"name": TITLE, "text": BODY}, ["name", "overview"])


def test_rank_reads_selected_fields_in_order(reranker):
    documents = [{"product": {"name": TITLE}, "answer": BODY, "text": "unused"}]
    (hit,) = reranker.rank(QUERY, documents, fields=["product.name", "answer"])
    assert hit.score == pytest.approx(compute_reference_scores(TINY, [(QUERY, f"{TITLE} {BODY}")])[0], abs=1e-4)
    with pytest.raises(InputError, match="No document has the field 'anwser'"):
        reranker.rank(QUERY, documents, fields=["text", "anwser"])


def test_score_equals_transformers_for_renamed_and_missing_fields(reranker):
    scores = reranker.score([(QUERY, {"title": TITLE, "content": BODY}), (QUERY, {"title": np.nan, "text": BODY})])
    np.testing.assert_allclose(
        scores, compute_reference_scores(TINY, [(QUERY, f"{TITLE} {BODY}"), (QUERY, BODY)]), atol=1e-4
    )


def test_rank_warns_about_minor_unread_text_but_not_identifiers(reranker):
    document = {"text": BODY, "caption": "A jar of dough", "headline": TITLE, "sku": "AB-12", "at": "2020-01-02T03:04Z"}
    with pytest.warns(UserWarning, match=r"\['caption', 'headline'\]"):
        reranker.rank(QUERY, [document])


def test_rank_raises_on_data_frame(reranker):
    with pytest.raises(InputError, match="Pass its rows"):
        reranker.rank(QUERY, pd.read_csv(io.StringIO(TABLE)))
