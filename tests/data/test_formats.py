"""Other tools' data set formats, runs whose third column has no name, and ir_datasets record types."""

import json
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lcerank.data import Corpus, Dataset, Run, read_qrels, read_queries
from lcerank.data.readers import named_datasets
from lcerank.data.readers.summary import open_read_scope
from lcerank.errors import InputError

ANSWERS = {"where do otters sleep": "In a holt.", "what do newts eat": "Worms.", "when do herons nest": "In March."}
DISTRACTOR = "The car park closes at dusk."
EXPECTED_PAIRS = set(ANSWERS.items())


def collect_pairs(dataset, min_grade=1):
    texts = dict(zip(dataset.corpus.ids.to_pylist(), dataset.corpus.table["text"].to_pylist(), strict=True))
    qrels = dataset.train | dataset.dev | dataset.test
    return {(dataset.queries[q], texts[doc]) for q in qrels for doc, grade in qrels[q].items() if grade >= min_grade}


def create_squad_paragraphs():
    paragraphs = [
        {"context": text, "qas": [{"id": f"q{index}", "question": query, "answers": [{"text": text}]}]}
        for index, (query, text) in enumerate(ANSWERS.items())
    ]
    unanswerable = {"id": "u", "question": "who owns it", "answers": [], "is_impossible": True}
    return [*paragraphs, {"context": DISTRACTOR, "qas": [unanswerable]}]


def create_flat_squad_records():
    return [
        {"id": qa["id"], "title": "Marsh", "context": paragraph["context"], "question": qa["question"]}
        | {"answers": {"text": [answer["text"] for answer in qa["answers"]], "answer_start": [0] * len(qa["answers"])}}
        for paragraph in create_squad_paragraphs()
        for qa in paragraph["qas"]
    ]


def create_task(query, text, *controls, **annotation_fields):
    result = [{"from_name": name, "type": kind, "value": {kind: value}} for name, kind, value in controls]
    return {"id": 1, "data": {"query": query, "text": text}, "annotations": [{"result": result, **annotation_fields}]}


def test_squad_labels_only_answerable_questions_in_every_layout(file, tmp_path):
    article, flat_records = {"title": "Marsh", "paragraphs": create_squad_paragraphs()}, create_flat_squad_records()
    pq.write_table(pa.Table.from_pylist(flat_records), tmp_path / "flat.parquet")
    for source in (
        file(json.dumps({"version": "v2.0", "data": [article]}, indent=1), "nested.json"),
        file(json.dumps(article), "article.jsonl"),
        file(json.dumps({"data": flat_records}), "wrapped.json"),
        file("\n".join(map(json.dumps, flat_records)), "flat.jsonl"),
        tmp_path / "flat.parquet",
        flat_records,
    ):
        dataset = Dataset.read(source)

        assert collect_pairs(dataset) == EXPECTED_PAIRS, source
        assert len(dataset.corpus) == len(Corpus.read(source)) == 4
        assert dataset.queries["q1"] == read_queries(source)["q1"] == "what do newts eat"


def test_llamaindex_keeps_ids_and_unlabelled_documents(file):
    content = {
        "queries": {f"q{index}": query for index, query in enumerate(ANSWERS)},
        "corpus": {f"n{index}": text for index, text in enumerate([*ANSWERS.values(), DISTRACTOR])},
        "relevant_docs": {f"q{index}": [f"n{index}"] for index in range(3)},
        "mode": "text",
    }
    path = file(json.dumps(content), "pairs.json")

    dataset = Dataset.read(path)

    assert collect_pairs(dataset, min_grade=0) == EXPECTED_PAIRS
    assert dataset.corpus.ids.to_pylist() == Corpus.read(path).ids.to_pylist() == list(content["corpus"])
    assert read_qrels(path) == {f"q{index}": {f"n{index}": 1} for index in range(3)}
    assert read_queries(path) == content["queries"]
    content["relevant_docs"]["q2"] = ["n9"]
    with pytest.raises(InputError, match=r"pairs\.json, line 1: relevant_docs names 'n9', which corpus does not"):
        Dataset.read(file(json.dumps(content), "pairs.json"))


@pytest.mark.parametrize(("kind", "positive", "negative"), [("choices", ["Yes"], ["No"]), ("number", 2, 0)])
def test_label_studio_ignores_skipped_and_unannotated_tasks(file, kind, positive, negative):
    tasks = [create_task(query, text, ("verdict", kind, positive)) for query, text in ANSWERS.items()]
    first, second, third = ANSWERS
    tasks += [
        create_task(first, DISTRACTOR, ("verdict", kind, negative), ("note", "textarea", ["off topic"])),
        create_task(second, DISTRACTOR, ("verdict", kind, positive), was_cancelled=True),
        create_task(third, DISTRACTOR) | {"annotations": []},
    ]

    dataset = Dataset.read(file(json.dumps(tasks), "export.json"))

    assert collect_pairs(dataset) == EXPECTED_PAIRS
    assert collect_pairs(dataset, min_grade=0) == EXPECTED_PAIRS | {(first, DISTRACTOR)}


def test_label_studio_requires_grade_column_for_two_controls(file):
    tasks = [create_task(*pair, ("fluent", "number", 0), ("useful", "rating", 3)) for pair in ANSWERS.items()]
    path = file(json.dumps(tasks), "export.json")

    with pytest.raises(InputError, match=r"line 1: the grade could be 'fluent' or 'useful'.*--grade-column"):
        Dataset.read(path)
    assert collect_pairs(Dataset.read(path, columns={"grade": "useful"}), min_grade=3) == EXPECTED_PAIRS


def test_nested_format_raises_with_line_on_missing_key(file):
    articles = [{"paragraphs": create_squad_paragraphs()}, {"paragraphs": [{"qas": []}]}]

    with pytest.raises(InputError, match="line 2: invalid SQuAD record: the key 'context' is missing"):
        Dataset.read(file("\n".join(map(json.dumps, articles)), "articles.jsonl"))


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("# qid:{index}: {query}*1\n", "{grade}\tqid:{index}\t # {document}\tA title\n"),
        ("", '{grade} qid:{index} 1:0.5 2:7 # {document} "{query}"\n'),
    ],
)
def test_ranklib_directory_reads_query_text_from_header_or_comment(file, tmp_path, header, line):
    texts = [*ANSWERS.values(), DISTRACTOR]
    file("".join(f"d{index}\t{text}\n" for index, text in enumerate(texts)), "corpus.tsv")
    content = "".join(header.format(index=index, query=query) for index, query in enumerate(ANSWERS))
    for index, query in enumerate(ANSWERS):
        content += line.format(grade=3, index=index, query=query, document=f"d{index}")
        content += line.format(grade=0, index=index, query=query, document="d3")
    path = file(content, "judgments.txt")

    assert collect_pairs(Dataset.read(tmp_path)) == EXPECTED_PAIRS
    assert read_qrels(path) == {str(index): {f"d{index}": 3, "d3": 0} for index in range(3)}


def test_ranklib_reads_letor_comments_and_raises_without_document_id(file):
    assert read_qrels(file("2 qid:10 1:0.1 #docid = GX-1 inc = 1\n")) == {"10": {"GX-1": 2}}
    with pytest.raises(InputError, match=r"line 1: .* is not a RankLib judgement with a document id"):
        read_qrels(file("2 qid:10 1:0.1 2:3\n"))


@pytest.mark.parametrize(("name", "separator"), [("run.tsv", "\t"), ("run.txt", " "), ("run.csv", ",")])
@pytest.mark.parametrize(
    ("values", "columns", "expected_order"),
    [
        ([80, 41, 5], None, "123"),
        ([0.9, 0.4, -2], None, "123"),
        ([2, 1, 1], None, "132"),
        ([1, 2, 7], None, "123"),
        ([2, 3, 1], None, "312"),
        ([3, 2, 1], None, None),
        ([41, 80, 5], None, None),
        ([0.1, 0.4, 0.9], None, None),
        ([3, 2, 1], {"score": "3"}, "123"),
        ([3, 2, 1], {"rank": "3"}, "321"),
    ],
)
def test_run_infers_ranks_or_scores_without_header(file, name, separator, values, columns, expected_order):
    path = file("".join(f"q1{separator}{doc}{separator}{value}\n" for doc, value in enumerate(values, 1)), name)

    if expected_order is None:
        with pytest.raises(InputError, match=r"line 1: column 3 .* ranks or scores. Pass --score-column 3"):
            Run.read(path, columns)
    else:
        assert "".join(Run.read(path, columns).to_dict()["q1"]) == expected_order


@pytest.mark.parametrize(("role", "expected_order"), [("score", "abc"), ("rank", "cba")])
def test_run_follows_space_separated_header(file, role, expected_order):
    assert "".join(Run.read(file(f"qid docid {role}\n1 a 3\n1 b 2\n1 c 1\n")).to_dict()["1"]) == expected_order


def test_run_reads_decimal_commas_when_one_cell_is_unambiguous(file):
    path = file("qid;docid;score\n1;a;12,345\n1;b;0,875\n1;c;7\n", "run.csv")

    assert Run.read(path).to_dict() == {"1": {"a": 12.345, "c": 7, "b": 0.875}}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["where do otters sleep\nwhy\n", "где спят выдры\n"])
def test_read_queries_raises_on_wide_encoding_without_byte_order_mark(file, encoding, text):
    with pytest.raises(InputError, match=r"line 1: this is not UTF-8.*Save the file as UTF-8"):
        read_queries(file(text.encode(encoding)))


def test_corpus_keeps_an_isolated_nul_character(file):
    text = "extracted from a PDF " * 5 + "\0 end"

    assert Corpus.read(file(f"1\t{text}\n")).get_texts([0]) == [text]


def test_ir_datasets_records_without_default_text_are_read_or_name_the_flag(monkeypatch):
    pytest.importorskip("ir_datasets")
    from ir_datasets.datasets.bright import BrightQuery
    from ir_datasets.datasets.clinicaltrials import ClinicalTrialsDoc
    from ir_datasets.datasets.codesearchnet import CodeSearchNetDoc

    def register_record_type(record_type):
        items = [record_type(*record_type._fields)]
        dataset = SimpleNamespace(has=lambda _: True, docs_iter=lambda: items, queries_iter=lambda: items)
        monkeypatch.setattr(named_datasets, "_load_dataset", lambda _: dataset)

    register_record_type(BrightQuery)
    assert read_queries("toy") == {"query_id": "text"}
    register_record_type(CodeSearchNetDoc)
    assert Corpus.read("toy").get_texts([0]) == ["code"]
    register_record_type(ClinicalTrialsDoc)
    with pytest.raises(InputError, match=r"'toy' has no default text field.*'summary'.*--text-column"):
        Corpus.read("toy")
    assert Corpus.read("toy", {"text": "summary"}).get_texts([0]) == ["title summary"]


def test_json_error_near_the_end_of_a_file_reports_its_cause_and_line(file):
    with pytest.raises(InputError, match=r"line 1: not JSON \(Illegal trailing comma.*, on line 3, near "):
        read_queries(file('{\n"q1": "why",\n"q2": "how",\n}\n', "queries.json"))


@pytest.mark.parametrize("separator", ",;")
def test_headerless_csv_of_ids_is_read_under_any_suffix(file, separator):
    path = file("q1,d1,1\nq1,d2,2\n".replace(",", separator), "table.txt")

    assert read_qrels(path) == {"q1": {"d1": 1, "d2": 2}}
    assert Run.read(path).to_dict() == {"q1": {"d1": -1, "d2": -2}}


def test_read_summary_lists_skipped_files_and_counts_trec_results(file, tmp_path):
    for name in "notes/a.md", "notes/scans/b.pdf", "notes/c.png":
        file("Some text.", name)

    with open_read_scope() as summary:
        Corpus.read(tmp_path / "notes")
        Run.read(file("q Q0 a 1 2 t\nq Q0 b 2 1 t\n"))

    assert summary.skipped_files == ["c.png", "scans/b.pdf"]
    assert [table.row_count for table in summary.tables] == [1, 2]
