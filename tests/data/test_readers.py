import gzip

import pytest

from lcerank.data import Corpus, Groups, Run, read_qrels, read_queries
from lcerank.data.readers import text_files
from lcerank.errors import InputError


def read_documents(path):
    return Corpus.read(path).table.to_pylist()


def read_results(path):
    return Run.read(path).to_dict()


def read_pools(path):
    groups = Groups.read(path)
    rows = zip(groups.queries, groups.positives, groups.negatives, strict=True)
    return [
        (query, groups.corpus.get_texts(positives), groups.corpus.get_texts(negatives))
        for query, positives, negatives in rows
    ]


DOCS = [{"id": "007", "text": '"Café" au lait'}, {"id": "NA", "text": ""}]
QRELS = {"007": {"NA": 2, "d#1": 0}, "7": {"NA": -1}}
POOLS = [("why é", ["yes"], ["no", "never"])]
SAMPLES = [
    (read_documents, '{"_id": "007", "text": "\\"Café\\" au lait"}\n{"_id": "NA", "text": null}\n', DOCS),
    (read_documents, '{"docid": "007", "contents": "\\"Café\\" au lait"}\n{"ID": "NA", "Text": ""}\n', DOCS),
    (read_documents, '007\t"Café" au lait\nNA\t\n', DOCS),
    (read_documents, 'Text\tID\n"Café" au lait\t007\n\tNA\n', DOCS),
    (read_documents, 'My corpus\t\t\n\tMarch\nid\ttext\n007\t"Café" au lait\nNA\t\n', DOCS),
    (read_documents, "0\t1\na\tsome words\n", [{"id": "a", "text": "some words"}]),
    (read_documents, '{"sku": "a", "text": ["one", "two"]}\n', [{"id": "a", "text": "one\ntwo"}]),
    (read_qrels, "1 0 a 1\n1 0 a 0\n1 0 a 0\n1 0 b yes\n", {"1": {"a": 0, "b": 1}}),
    (read_queries, "Questions\t\nqid\tquery\n7\ta\n", {"7": "a"}),
    (read_documents, '"id"\t"text"\n"007"\t"""Café"" au lait"\n"NA"\t""\n', DOCS),
    (read_documents, '1\t"open\n2\tshut"\n', [{"id": "1", "text": '"open'}, {"id": "2", "text": 'shut"'}]),
    (read_documents, "D1\thttp://a\t\t\n", [{"id": "D1", "text": "", "title": "", "url": "http://a"}]),
    (read_qrels, '"query-id"\t"corpus-id"\t"score"\n"q"\t"5"" disk"\t"1"\n', {"q": {'5" disk': 1}}),
    (read_pools, '"why é"\t"yes"\t"no"\nwhy é\tyes\tnever\n', POOLS),
    (
        read_pools,
        "who\tAda\tBo\nwhich year\t1999\t2001\n",
        [("who", ["Ada"], ["Bo"]), ("which year", ["1999"], ["2001"])],
    ),
    (read_pools, "Question\tPassage\tLabel\nwhy é\tyes\t2\nwhy é\tno\t0\nwhy é\tnever\tno\nwhy é\tunjudged\t\n", POOLS),
    (read_pools, "anchor\tpositive\tnegative_1\tnegative_2\nwhy é\tyes\tno\tnever\n", POOLS),
    (
        read_pools,
        '{"query": "why é", "positive_passages": [{"text": "yes"}], "neg": [{"text": "no"}, "never"]}\n',
        POOLS,
    ),
    (read_documents, '[\n{"id": "007", "text": "\\"Café\\" au lait"},\n{"id": "NA", "text": ""}\n]\n', DOCS),
    (read_documents, "<DOC>\n<DOCNO> 007 </DOCNO>\n&quot;Café\" au\n<B>lait</DOC>\n<doc id='NA'></doc>\n", DOCS),
    (
        read_queries,
        "<top>\n<num> Number: 051\n<title> Topic: AT&T\n<desc> Description:\nmore\n</top>\n",
        {"51": "AT&T"},
    ),
    (
        read_queries,
        '<topics>\n<topic number="07"><query>a</query><question>b</question></topic></topics>\n',
        {"07": "a"},
    ),
    (read_queries, "why, then\n2 or 3 cats\n长城\n", {"row-1": "why, then", "row-2": "2 or 3 cats", "row-3": "长城"}),
    (read_queries, "Question\nwhy, then\n", {"row-1": "why, then"}),
    (read_qrels, "Score\tQuery ID\tDocNo\n2\t007\tNA\n0\t007\td#1\n-1\t7\tNA\n", QRELS),
    (read_results, "qid\tdocid\tscore\n1\ta\t0,5\n", {"1": {"a": 0.5}}),
    (read_qrels, "qid\tpid\n1\ta\n", {"1": {"a": 1}}),
    (read_results, "docno\tqid\trank\tscore\na\t1\t1\t0.5\nb\t1\t0\t2\n", {"1": {"b": 2, "a": 0.5}}),
    (read_documents, "D1\thttp://a\t\tbody\n", [{"id": "D1", "text": "body", "title": "", "url": "http://a"}]),
    (read_queries, '{"_id": 7, "text": "a", "metadata": {}}\n{"qid": "007", "query": "b"}\n', {"7": "a", "007": "b"}),
    (read_queries, "qid\tquery\n7\ta\n007\tb\n", {"7": "a", "007": "b"}),
    (read_qrels, "# a comment\n007 0 NA 2\n007  Q0\td#1 0\n7\t0\tNA\t-1\n007 0 NA 2\n", QRELS),
    (read_qrels, "query-id\tcorpus-id\tscore\n007\tNA\t2\n007\td#1\t0\n7\tNA\t-1\n", QRELS),
    (read_qrels, "007\tNA\t2.0\n7\tNA\t-1\n007\td#1\t0\n", QRELS),
    (read_qrels, "#1\tmy doc\t1\n", {"#1": {"my doc": 1}}),
    (
        read_results,
        "1 Q0 a 9 1e-2 x\n2\tQ0\tb c\t1\t  -3\tx some junk\n1 Q0 b 9 +4 x and more\n",
        {"1": {"b": 4, "a": 0.01}, "2": {"b c": -3}},
    ),
    (read_results, "1\tb\t2\n1\ta\t1\n2\tb\t1\n", {"1": {"a": -1, "b": -2}, "2": {"b": -1}}),
    (read_pools, '{"query": "why é", "pos": "yes", "neg": ["no", "never"], "neg_scores": [1, 2]}\n', POOLS),
    (read_pools, "query\tpositive\tnegative\nwhy é\tyes\tno\nwhy é\tyes\tnever\n", POOLS),
]
TRANSFORMS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n"),
    "no last newline": lambda text: text[:-1],
    "trailing tab": lambda text: text.replace("\n", "\t\n"),
    "concatenated files": lambda text: text.replace("\n", "\n\ufeff"),
}


@pytest.mark.parametrize(("read", "text", "expected"), SAMPLES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_readers_ignore_line_endings_blank_lines_and_gzip(file, read, text, expected, transform):
    text = TRANSFORMS[transform](text)

    assert read(file(text)) == expected
    assert read(file(gzip.compress(text.encode()), "input.gz")) == expected


def test_json_reader_preserves_spelling_of_numeric_ids(file):
    ids = ["7", "7.0", "1.10", "1e5", "123456789012345678901234567890"]

    assert Corpus.read(file("".join(f'{{"id": {id}, "text": "t"}}\n' for id in ids))).ids.to_pylist() == ids


def test_json_reader_replaces_lone_surrogate(file):
    assert read_documents(file('{"id": 1, "text": "\\ud83d\\ude00 \\ud83d"}')) == [{"id": "1", "text": "😀 ?"}]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_documents, '{"id": "1", "text": "a"}\n\n{"id": "2", "te', "line 3: not JSON"),
        (
            read_documents,
            '{"id": "1", "words": "a"}',
            "line 1: .* text. The columns are 'id', 'words'. .* --text-column",
        ),
        (read_documents, '{"id": null, "text": "a"}', "line 1: the id is empty"),
        (read_documents, '{"id": "1", "text": [7]}', "line 1: the text is a list"),
        (read_documents, '[{"id": "1", "text": "a"},\n7]', "line 2: a record is not a JSON object"),
        (read_documents, '[{"id": "1", "text": "a"},\n', "line 2: the JSON array does not end"),
        (read_documents, '{"id": "1", "text": "a"}\n{"text": "b"}', "line 2: only some records have the id"),
        (
            read_documents,
            "id\ttext\tbody\n1\ta\tb\n",
            "line 1: the text could be 'text' or 'body'. The columns are 'id', ",
        ),
        (read_documents, "ref\ttext\n1\ta\n", "line 1: .* id. The columns are 'ref', 'text'. .* --id-column"),
        (read_documents, "Nummer\tInhalt\n1\ta\n2\tb\n", "line 1: .*'Nummer', 'Inhalt'.* --id-column"),
        (read_documents, "col1\tcol2\na\tsome words\n", "line 1: .* looks like a header"),
        (read_documents, "a text of some words\td1\nanother\td2\n", "line 1: .* the other way round.* --text-column"),
        (read_documents, "a text of some words\talpha\nanother text\tbeta\n", "line 1: .* the other way round"),
        (read_documents, "长城有多长\t1\n", "line 1: .* the other way round"),
        (read_documents, "1\tA title\t2020\tthe body\n", "line 1: .* MS MARCO's columns"),
        (read_queries, "linux\t12\nbsd\t13\n", "line 1: .* the other way round.* --query-column"),
        (read_documents, 'id,text\n1,"open\n2,shut\n', "line 2: a quote does not close"),
        (read_documents, "id,text\n1,one, two\n", "line 2: '1' starts a row of 3 where there are 2 columns"),
        (read_documents, "1\ta\n2\tb\tc\n", "line 2: '2' starts a row of 3 where there are 2 columns"),
        (read_documents, "1\ta\tb\n", "line 1: .* 3 is not a usual number of columns"),
        (read_documents, "1 a text\n", "line 1: .* 1 is not a usual number of columns"),
        (read_documents, "id\ttext\n1\t\n2\t\n", "every document is empty"),
        (read_documents, "My corpus\t\t\n1\ta\n", "line 1: .* has one cell filled. If it is a title"),
        (read_queries, "My queries\t\n1\ta\n", "line 1: .* has one cell filled"),
        (read_documents, "My corpus\t2024\nid\ttext\n1\ta\n", "line 1: .* is above the header, at 2"),
        (read_pools, "why\tD22\tD33\n", "contains ids, not texts"),
        (read_documents, "id\ttext\n", "contains no documents"),
        (
            read_documents,
            "1\ta\n2\tb\n1\tc\n1\td\n",
            r"1 id is used more than once, for example '1' \(documents 1 and 3\)",
        ),
        (read_documents, "<DOC>\n<DOCNO> 1 </DOCNO>\n", "line 1: the element does not end"),
        (read_documents, "<DOC>\n<DOCNO>1</DOCNO>\n<DOC></DOC>", "line 3: <DOC> is inside the element from line 1"),
        (read_documents, "<top><num>1</top>", "has no <DOC>"),
        (read_documents, b"1\ta\n" * 5000 + b"2\tcaf\xe9\n", "line 5001: this is not UTF-8"),
        (read_queries, "q1 why is that so\nq2,who\n", "line 1: .* an id where a query's text should be"),
        (read_queries, "query\tcount\nwhy\t3\n", "line 1: .* or pass --query-id-column none"),
        (read_queries, "query,count\nwhy,3\n", "line 1: .* may have several columns"),
        (read_queries, "1\ta\n1\tb\n", "line 2: query '1' already has another text"),
        (read_qrels, "1 0 a good\n1 0 b 1\n", "line 1: .* not an integer.* --grade-map good=1"),
        (read_qrels, "1 0 a 0.5\n", "line 1: .* not an integer"),
        (read_qrels, "1 0 a 1\n1 0 2\n", "line 2: .* does not have 4 columns"),
        (read_qrels, "1 Q0 a 1 2.5 run\n", "line 1: .* does not have 4 columns"),
        (read_qrels, "qid\tdocid\tstars\n1\t1\t5\n1\t2\t0\n", "'stars' .* --grade-column stars"),
        (read_qrels, "qid,docid,grade\n1,1,0.5\n", "line 2: the grade '0.5' is not an integer"),
        (read_qrels, "query-id\tcorpus-id\tscore\n", "only a header"),
        (read_results, "1 Q0 a 1 2 x\n1 Q0 b 2 nan x\n", "line 2: .* score that is not a finite number"),
        (read_results, "1 Q0 a 1 2,5 x\n", "line 1: .* score that is not a finite number"),
        (read_results, "1 Q0 a 1 2 x\n1 Q0 a 2 1 x\n", "line 2: query '1' lists document 'a' again, after line 1"),
        (read_results, "1 Q0 page 7 1 2.5 x\n", "line 1: .* If ids contain spaces"),
        (read_results, "1 Q0 a 1 2 x\n1 Q0 b\n", "line 2: .* does not have 6 columns"),
        (read_results, "1 0 a 1\n", "line 1: .* does not have 6 columns"),
        (read_results, "qid;docid;score\n1;a;1,200\n", "line 2: the comma in '1,200' could mark decimals or thousands"),
        (read_results, "1\ta\t0.5\n1\tb\t0.9\n", "line 1: .* could hold ranks or scores"),
        (read_results, "1\ta\t1\n1\tb\t1\n", "line 2: .* the rank of line 1"),
        (read_results, "qid,docid\n1,a\n", 'line 2: no column is named "score" or "rank"'),
        (read_pools, "1\t22\t33\n", "line 1: .* an id where a query's text should be"),
        (read_pools, "q\tyes\n", "1 with no negative"),
        (read_pools, '{"query": "q", "pos": [12], "neg": [13]}', "contains ids, not texts"),
        (read_pools, '{"query": "q", "pos": ["a"]}', "1 with no negative"),
        (read_pools, '{"query": "q", "pos": ["a"], "neg": []}', "1 with no negative"),
    ],
)
def test_readers_raise_with_path_and_line_on_invalid_content(file, read, text, message):
    with pytest.raises(InputError, match=rf"input\.txt.*{message}"):
        read(file(text))


@pytest.mark.parametrize("read", [read_documents, read_queries, read_qrels, read_results, read_pools])
def test_readers_raise_with_cause_on_unreadable_file(file, tmp_path, read):
    compressed = gzip.compress(b"1\ta\t1\n")
    for path, message in [
        (tmp_path / "absent.tsv", "does not exist"),
        (file("\n"), "is empty"),
        (file(compressed[:15], "cut.gz"), "not a valid gzip file"),
        (file(compressed, "zipped.tsv"), r"end its name in \.gz"),
        (file("1\ta\n".encode("utf-16"), "wide.tsv"), "not UTF-8"),
        (file("x", "a.XLS"), "Save it as xlsx or CSV"),
        (file("x", "a.pkl"), "can run code"),
        (file("PK", "a.xlsx"), "not a readable Excel workbook"),
        (file("PAR1", "a.parquet"), "not a readable Parquet file"),
    ]:
        with pytest.raises(InputError, match=message):
            read(path)


def test_trec_readers_match_str_split_on_nist_files(collections):
    directory = collections / "trec_eval"
    for name, read, column in [
        ("results.test", read_results, 4),
        ("results.trunc", read_results, 4),
        ("qrels.rel_level", read_qrels, 3),
        ("qrels.test.with-comments", read_qrels, 3),
    ]:
        expected = {}
        for cells in map(str.split, (directory / name).read_text().splitlines()):
            if cells[0] != "#":
                expected.setdefault(cells[0], {})[cells[2]] = float(cells[column])
        assert read(directory / name) == expected


def test_readers_parse_third_party_sample_files(collections):
    directory = collections / "formats"

    assert read_documents(directory / "pyserini-docs.json") == read_documents(directory / "msmarco-collection.tsv")[:2]
    assert read_queries(directory / "msmarco-doctrain-queries.tsv.gz")["135920"] == "definition of linux"
    assert read_qrels(directory / "msmarco-doctrain-qrels.tsv.gz")["602606"] == {"D1098819": 1}
    assert len(read_pools(directory / "msmarco-triples.tsv")) == 100
    assert len(read_pools(directory / "query-pos-neg.jsonl")) == 10
    assert read_documents(directory / "trec-docs.sgml") == [
        {
            "id": "AP-0001",
            "text": "Hopefully we get this right",
            "title": "This is head and should be included This is headline and should be included",
        },
        {"id": "doc2", "text": "here is some text.", "title": ""},
    ]
    topics = read_queries(directory / "trec-topics.51-100.gz")
    assert (list(topics), topics["51"]) == ([str(number) for number in range(51, 101)], "Airbus Subsidies")
    assert read_queries(directory / "trec-topics.51-100.gz", {"query": "description"})["51"].startswith("Document will")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("chunk_bytes", [7, 8, 1 << 20])
def test_text_reader_locates_invalid_utf8_at_any_chunk_boundary(file, monkeypatch, newline, chunk_bytes):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", chunk_bytes)
    for line_count in range(9):
        path = file(f"é长{newline}".encode() * line_count + b"\xff")

        with pytest.raises(InputError, match=f"line {line_count + 1}: this is not UTF-8"):
            text_files.TextFileReader(path).read_all()


def test_records_from_python_objects_replace_lone_surrogate():
    assert read_documents([{"id": "1", "text": "a\ud83d"}]) == [{"id": "1", "text": "a?"}]
    assert read_queries({"q": "b\udc00"}) == {"q": "b?"}
    assert read_pools([{"query": "q", "pos": ["a\ud83d"], "neg": ["b"]}]) == [("q", ["a?"], ["b"])]
