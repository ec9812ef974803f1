"""Reading of tables written by the csv module, pandas, openpyxl, Arrow and Hugging Face datasets."""

import csv
import io
import json
import os
import threading
from contextlib import suppress
from datetime import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcerank.data import Corpus, Run, read_qrels, read_queries
from lcerank.data.readers import text_files
from lcerank.errors import InputError
from lcerank.storage.artifacts import write_artifact
from lcerank.storage.resume import open_resume_directory

DOCS = [
    {"id": "007", "text": 'One, two; "three"\n\n\tand four', "title": "Café"},
    {"id": "NA", "text": '"Quoted" at first', "title": ""},
    {"id": "123456789012345678901", "text": "a\tb", "title": "长城"},
]
FRAME = pd.DataFrame(DOCS)[["id", "title", "text"]].rename(columns={"id": "Doc ID", "text": "BODY"})
WRITERS = {
    "a.csv": lambda path: FRAME.to_csv(path, index=False),
    "excel.CSV": lambda path: FRAME.to_csv(path, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "a.csv.gz": lambda path: FRAME.to_csv(path, index=False, quoting=csv.QUOTE_ALL),
    "a.tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
    "pipes.txt": lambda path: FRAME.to_csv(path, index=False, sep="|"),
    "a.xlsx": lambda path: FRAME.to_excel(path, index=False, startrow=2, startcol=1),
    "a.parquet": FRAME.to_parquet,
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "records.json": lambda path: FRAME.to_json(path, orient="records", indent=2),
    "columns.json": FRAME.to_json,
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": DOCS})),
    "keyed.json": lambda path: path.write_text(json.dumps(pd.DataFrame(DOCS).set_index("id").to_dict("index"))),
}


def read_documents(source, **columns):
    return Corpus.read(source, columns).table.to_pylist()


def write_workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("name", WRITERS)
def test_corpus_is_equal_for_every_file_format(tmp_path, name):
    WRITERS[name](tmp_path / name)

    assert read_documents(tmp_path / name) == DOCS


def test_corpus_is_equal_for_every_in_memory_table_type():
    import datasets

    table = pa.Table.from_pandas(FRAME)
    for source in (
        FRAME,
        FRAME.set_index("Doc ID"),
        table,
        FRAME.to_dict("list"),
        iter(DOCS),
        datasets.Dataset(table).with_format("numpy"),
        datasets.Dataset(table).to_iterable_dataset(),
    ):
        assert read_documents(source) == DOCS


def test_dataframe_nulls_become_empty_and_integral_floats_become_integers():
    frame = pd.DataFrame({"id": [7.0, 8.0], "text": [pd.NA, 5], "year": [1999, None], "tags": [["a"], []]})

    assert read_documents(frame) == [{"id": "7", "text": "", "year": "1999"}, {"id": "8", "text": "5", "year": ""}]


def test_qrels_and_runs_read_pyterrier_frames_and_nested_dicts(file):
    frame, nested = pd.DataFrame({"qid": [1, 1], "query": "why", "docno": ["a", "b"]}), {"1": {"a": 2, "b": 0}}

    assert read_qrels(frame.assign(label=[2, 0])) == read_qrels(file(json.dumps(nested), "a.json")) == nested
    assert Run.read(frame.assign(score=[2.0, 0.0], rank=[0, 1])).to_dict() == Run.read(nested).to_dict() == nested
    assert read_queries(frame) == {"1": "why"}


cells = st.text('ab é,;|"\n\t', max_size=8).filter(lambda text: text == text.strip() and " \n" not in text)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t"), st.sampled_from([0, 1]))
def test_csv_reader_round_trips_csv_module_output(tmp_path_factory, rows, delimiter, quoting):
    buffer = io.StringIO()
    expected = [{"id": str(key), "text": "x" + text, "title": title} for key, (text, title) in enumerate(rows)]
    writer = csv.DictWriter(buffer, ["id", "text", "title"], delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(expected)
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_bytes(buffer.getvalue().encode())

    assert read_documents(path) == expected


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "records.json"])
def test_readers_parse_records_across_chunk_boundaries(tmp_path, monkeypatch, name):
    WRITERS[name](tmp_path / name)
    for size in range(25, 60):
        monkeypatch.setattr(text_files, "_CHUNK_BYTES", size)
        assert read_documents(tmp_path / name) == DOCS


def test_csv_reader_skips_and_reports_spreadsheet_preamble(file, capsys):
    path = file("sep=;\nOur articles;;\nExported;2024;\n;;\n ID ; Title ;Text;\n1;a;b, c;\n;;;\n2;;d;\n;;;\n", "a.csv")

    assert read_documents(path) == [{"id": "1", "text": "b, c", "title": "a"}, {"id": "2", "text": "d", "title": ""}]
    assert "line 2: 'Our articles' is a title" in capsys.readouterr().err


def test_csv_reader_accepts_field_over_csv_module_default_limit(file):
    assert read_documents(file(f'id,text\n1,"{"a," * 100_000}"\n', "a.csv"))[0]["text"] == "a," * 100_000


def test_columns_option_selects_by_name_or_number(file):
    expected = [{"id": "d1", "text": "some words"}]

    assert read_documents(file("SKU;Beschreibung\nd1;some words\n", "a.csv"), id="sku", text="Beschreibung") == expected
    assert read_documents(file("some words\td1\n"), text="1") == expected
    assert read_documents(file("x\tsome words\td1\n"), text="2", id="3") == expected
    assert read_documents(file("id\ttext\tbody\nd1\tteaser\tsome words\n"), text="body") == expected
    with pytest.raises(InputError, match=r"no column is 'bdy'\. The columns are 'id', 'text', 'body'"):
        read_documents(file("id\ttext\tbody\nd1\tteaser\tsome words\n"), text="bdy")
    with pytest.raises(InputError, match=r"`columns` must be .* roles.*; got {'body': 'text'}"):
        read_documents(DOCS, body="text")


def test_workbook_reader_selects_only_matching_sheet_and_raises_on_several(tmp_path):
    rows = [["id", "text", "day"], [7, "a_x000D_\nb", datetime(2020, 1, 2)], [8.0, 12]]
    path = write_workbook(tmp_path / "a.xlsx", Notes=[["Read me"]], Articles=rows)
    assert read_documents(path) == [
        {"id": "7", "text": "a\nb", "day": "2020-01-02"},
        {"id": "8", "text": "12", "day": ""},
    ]

    write_workbook(path, Articles=rows, Questions=[["id", "text"], [1, "why"]])
    with pytest.raises(InputError, match=r"has the sheets 'Articles', 'Questions'. Name one, as in .*a\.xlsx#Articles"):
        read_documents(path)
    assert read_queries(f"{path}#questions") == {"1": "why"}


def test_corpus_reads_directory_of_text_files_with_paths_as_ids(file, tmp_path, capsys):
    file("---\ntags: a\n---\n\n# Setting up\n\nInstall it.\n", "guide/my setup.md")
    file("\ufeffPlain\r\ntext", "notes.TXT")
    for ignored_name in ".env.txt", ".git/notes.txt", "docs.json":
        file("{}", ignored_name)

    assert read_documents(tmp_path) == [
        {"id": "guide/my setup.md", "text": "Install it.", "title": "Setting up"},
        {"id": "notes.TXT", "text": "Plain\ntext", "title": "notes"},
    ]
    assert "skipped 1 of 3 files of other types, such as 'docs.json'" in capsys.readouterr().err


def test_corpus_concatenates_directory_of_tables(file, tmp_path):
    file(json.dumps(DOCS[:2]), "part-0.json")
    file(json.dumps(DOCS[2]), "part-1.jsonl")
    file("About", "README.md")

    assert read_documents(tmp_path) == DOCS


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_read_qrels_accepts_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=["1 0 a 1\n"], daemon=True).start()

    assert read_qrels(tmp_path / "pipe") == {"1": {"a": 1}}


def test_corpus_ignores_lcerank_outputs_inside_its_directory(file, tmp_path):
    file("Install it.", "setup.md")
    expected = read_documents(tmp_path)
    with write_artifact(tmp_path / "out", "fit", 1, {}) as directory:
        (directory / "README.md").write_text("A model card")
    with suppress(KeyboardInterrupt), open_resume_directory(tmp_path / "again", "key") as resume_directory:
        (resume_directory / "history.json").write_text('[{"step": 1, "loss": 2}]')
        raise KeyboardInterrupt

    assert read_documents(tmp_path) == expected
