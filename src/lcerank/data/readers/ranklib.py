"""RankLib judgement lists, `grade qid:1 [features] # document [query]`, as learning-to-rank tools export them."""

import re

from lcerank.data.readers.cells import SPREADSHEET_ERRORS
from lcerank.data.readers.columns import ColumnSchema, Rows
from lcerank.data.readers.text_files import TextFileReader, create_line_error, quote_excerpt

_FILE_START = re.compile(r"(?:[\s\ufeff]*+#.*+)*+[\s\ufeff]*+\S++\s++qid:\S++\s++(?:#|\w++:)")
_QUERY_HEADER = re.compile(r"#\s*+qid:([^\s:]++):\s*+(.*)")
_QUERY_WEIGHT = re.compile(r"\*\d{1,9}(?:\.\d{1,20})?$")
# LETOR writes the comment as `docid = GX01 inc = 1`, with no query text.
_JUDGEMENT = re.compile(r"(\S++)\s++qid:([^\s#]++)[^#]*+#\s*+(?:docid\s*+=\s*+(\S++).*|(.+))")


def is_ranklib(reader: TextFileReader) -> bool:
    return bool(_FILE_START.match(reader.head))


def read_ranklib_rows(reader: TextFileReader, schema: ColumnSchema) -> Rows:
    """Yield one row per judgement. A query's text is in its `# qid:1: text` header, or else after the document id."""
    header_queries: dict[str, str] = {}
    for line_number, raw_line in reader.iterate_lines():
        line = raw_line.strip()
        if header := _QUERY_HEADER.match(line):
            header_queries[header[1]] = _QUERY_WEIGHT.sub("", header[2]).strip()
        if not line or (line.startswith("#") and line.split(maxsplit=1)[0] not in SPREADSHEET_ERRORS):
            continue
        if not (judgement := _JUDGEMENT.match(line)):
            problem = (
                f"{quote_excerpt(line)} is not a RankLib judgement with a document id. Write `grade qid:1 # document`."
            )
            raise create_line_error(reader.path, line_number, problem)
        grade, query_id, letor_id, comment = judgement.groups("")
        document_id, _, comment_query = (letor_id or comment).partition("\t" if "\t" in comment else " ")
        query = header_queries.get(query_id) or re.sub(r'^"(.*)"$', r"\1", comment_query.strip())
        record = {"query_id": query_id, "query": query, "doc_id": document_id.strip(), "grade": grade}
        if "query" not in schema.names:
            del record["query"]
        elif not query:
            problem = f"qid:{query_id} has no query text. Pass --queries, or add the header `# qid:{query_id}: text`."
            raise create_line_error(reader.path, line_number, problem)
        yield line_number, tuple(record), tuple(record.values())
