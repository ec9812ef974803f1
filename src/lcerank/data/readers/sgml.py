"""TREC documents and topics: SGML with unclosed tags and bare ampersands, which XML parsers reject."""

import html
import re
from collections.abc import Iterator

from lcerank.data.readers.columns import ColumnSchema, Roles, Row, Rows
from lcerank.data.readers.text_files import LENGTH_LIMIT_MESSAGE, MAX_CHARACTERS, TextFileReader, create_line_error
from lcerank.errors import InputError

_FILE_START = re.compile(r"\s*+<(doc|top|topics?|\?xml|!doctype|!--)[\s>]", re.IGNORECASE)
_TAG = re.compile(r"<(/?)([a-z][\w.:-]*+)(?:\s[^<>]*+)?/?>|<!--[^<>]*+>", re.IGNORECASE)
_ID_ATTRIBUTE = re.compile(r"""\b(?:id|number)\s*+=\s*+["']([^"']*+)""", re.IGNORECASE)
_ENTITY = re.compile(r"&#?\w{1,30};")
_FIELD_PREFIX = re.compile(r"^(number|topic|description|narrative)\s*:\s*", re.IGNORECASE)
_TITLE_TAGS = {"title", "headline", "head", "hl", "ti", "ttl"}
_BODY_TAGS = {"text", "body", "lp", "leadpara"}
_IGNORED_TAGS = {"docno", "docid", "docoldno", "dochdr", "script", "style"}
_TOPIC_FIELDS = {"num": "qid", "query": "title", "desc": "description", "question": "description", "narr": "narrative"}


def is_sgml(reader: TextFileReader) -> bool:
    return bool(_FILE_START.match(reader.head))


def read_sgml_rows(reader: TextFileReader, schema: ColumnSchema) -> Rows:
    if schema.kind == "documents":
        return (_parse_document(*element) for element in _iterate_elements(reader, "doc"))
    if schema.kind == "queries":
        return (_parse_topic(*element) for element in _iterate_elements(reader, "top|topic"))
    raise InputError(f"{reader.path} is SGML or XML. Use {schema.expected}.")


def _iterate_elements(reader: TextFileReader, name_pattern: str) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, id attribute and content of each element whose name matches `name_pattern`."""
    boundary = re.compile(rf"<(/?)(?:{name_pattern})(\s[^<>\n]*+)?>", re.IGNORECASE)
    path, start_line, element_id, content, has_elements = reader.path, 0, "", "", False
    for line_number, block in reader.iterate_blocks():
        offset = 0
        for tag in boundary.finditer(block):
            line_number += block.count("\n", offset, tag.start())
            if bool(tag[1]) != bool(start_line):
                problem = f"is inside the element from line {start_line}" if start_line else "has no opening tag"
                raise create_line_error(path, line_number, f"{tag[0][:60]} {problem}. Add the missing tag.")
            if start_line:
                yield start_line, element_id, content + block[offset : tag.start()]
            element_id, content, has_elements = "".join(_ID_ATTRIBUTE.findall(tag[2] or "")[:1]), "", True
            start_line, offset = 0 if start_line else line_number, tag.end()
        if start_line:
            content += block[offset:] + "\n"
            if len(content) > MAX_CHARACTERS:
                raise create_line_error(path, start_line, f"the element {LENGTH_LIMIT_MESSAGE}. Close it, or split it.")
    if start_line:
        raise create_line_error(path, start_line, "the element does not end. The file is truncated: download it again.")
    if not has_elements:
        raise InputError(f"{path} has no <{name_pattern[:3].upper()}>. Use TREC SGML, or convert the file to a table.")


def _iterate_text_nodes(content: str) -> Iterator[tuple[str, bool, str]]:
    """Yield, for each text between tags, the preceding tag's name, whether it is an opening tag, and the text."""
    tag_name, is_opening, offset = "", False, 0
    for tag in _TAG.finditer(content):
        yield tag_name, is_opening, content[offset : tag.start()]
        tag_name, is_opening, offset = (tag[2] or "").lower(), not tag[1] and not tag[0].endswith("/>"), tag.end()
    yield tag_name, is_opening, content[offset:]


def _join_text(texts: list[str]) -> str:
    """Join `texts`, decoding entities and collapsing whitespace."""
    return " ".join(_ENTITY.sub(lambda entity: html.unescape(entity[0]), " ".join(texts)).split())


def _parse_document(line_number: int, element_id: str, content: str) -> Row:
    """Take the text from the body tags or, if there are none, from outside the title tags and the ignored tags."""
    open_tags: set[str] = set()
    texts: dict[str, list[str]] = {"id": [], "title": [], "body": [], "other": []}
    for tag_name, is_opening, text in _iterate_text_nodes(content):
        if tag_name in _TITLE_TAGS or tag_name in _BODY_TAGS or tag_name in _IGNORED_TAGS:
            (open_tags.add if is_opening else open_tags.discard)(tag_name)
        if tag_name == "docno" and is_opening:
            texts["id"].append(text)
        elif not open_tags & _IGNORED_TAGS:
            texts["title" if open_tags & _TITLE_TAGS else "body" if open_tags else "other"].append(text)
    fields = {"id": _join_text(texts["id"]) or element_id, "text": _join_text(texts["body"] or texts["other"])}
    if title := _join_text(texts["title"]):
        fields["title"] = title
    return line_number, Roles(fields), tuple(fields.values())


def _parse_topic(line_number: int, element_id: str, content: str) -> Row:
    fields = {"qid": element_id}
    for tag_name, is_opening, text in _iterate_text_nodes(content):
        if is_opening and tag_name:
            fields[_TOPIC_FIELDS.get(tag_name, tag_name)] = _FIELD_PREFIX.sub("", _join_text([text]))
    # Early TREC topics are numbered 051, and their qrels 51.
    fields["qid"] = re.sub(r"^0+(?=\d+$)", "", fields["qid"]) if "Number:" in content else fields["qid"]
    return line_number, tuple(fields), tuple(fields.values())
