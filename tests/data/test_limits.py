"""Input past a limit is rejected after bounded work and memory, and corrupted input raises only InputError."""

import gzip
import io
import json
import subprocess
import sys
import zipfile

import fuzz
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

MIB = 1 << 20

# Reads each file under a memory limit, and prints the bytes read, the records parsed and the error.
MEMORY_LIMITED_SCRIPT = """
import json, resource, sys
import openpyxl, pyarrow.parquet
from lcerank.data import Corpus, Run
from lcerank.data.readers.records import Records
from lcerank.errors import InputError

def read_counter(file_name, key):
    return int(next(line for line in open(f"/proc/self/{file_name}") if line.startswith(key)).split()[1])

def count_records(records, iterate=Records.__iter__):
    global record_count
    for record_count, record in enumerate(iterate(records), 1):
        yield record

Corpus.read({"imports": "done"})
Records.__iter__ = count_records
resource.setrlimit(resource.RLIMIT_DATA, ((read_counter("status", "VmData") << 10) + (1 << 30),) * 2)
for path in sys.argv[1:]:
    record_count, initial_bytes = 0, read_counter("io", "rchar")
    try:
        (Run if ".run" in path else Corpus).read(path)
    except InputError as error:
        print(json.dumps([read_counter("io", "rchar") - initial_bytes, record_count, str(error)]))
"""


def create_gzip_bomb(start, repeated):
    """Return concatenated gzip members that expand to 10 GB."""
    return gzip.compress(start) + gzip.compress(repeated * ((1 << 23) // len(repeated))) * 1200


def create_workbook(rows):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in fuzz.create_workbook_members().items():
            archive.writestr(name, data.replace(b"</sheetData>", rows + b"</sheetData>"))
    return file.getvalue()


def create_parquet(rows, text):
    file = io.BytesIO()
    texts = pa.DictionaryArray.from_arrays(pa.repeat(0, rows), [text])
    pq.write_table(pa.table({"text": texts}), file, compression="zstd", store_schema=False)
    return file.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA and /proc need Linux")
def test_readers_reject_oversized_input_after_bounded_work(tmp_path):
    fields = "".join(f'{{"id": {number}, "text": "", "f{number}": ""}}\n' for number in range(50_000))
    letters = b"a" * 5000
    cases = {  # The file's first bytes, its size after padding with zero bytes, and the expected error.
        "line.tsv": (b"1\ta\n2\t" + letters, 1 << 33, "line 2: the line has over 33,554,432 characters"),
        "line.run": (b"1 Q0 a 1 1 x" + letters, 1 << 33, "line 1: the line has over"),
        "record.jsonl": (b'{"id": 1, "text": "' + letters, 1 << 33, "line 1: the record has over"),
        "quote.csv": (b'id,text\n1,"' + (b"a" * 999 + b"\n") * 35_000, 1 << 33, "line 2: the row has over"),
        "element.trec": (b"<DOC>" + (b"a" * 999 + b"\n") * 35_000, 1 << 33, "line 1: the element has over"),
        "deep.jsonl": (b'{"id": 1, "text": ' + b"[" * 1_000_000, 0, "line 1: the record is nested too deeply"),
        "fields.jsonl": (fields.encode(), 0, "over 256 different fields"),
        "letters.tsv.gz": (create_gzip_bomb(b"1\t", b"a"), 0, "expands to over 200 times"),
        "blank.tsv.gz": (create_gzip_bomb(b"1\ta\n", b"\n"), 0, "expands to over 200 times"),
        "records.jsonl.gz": (create_gzip_bomb(b"", b'{"id": 1, "text": "a"}\n'), 0, "expands to over 200 times"),
        "lines.run.gz": (create_gzip_bomb(b"", b"1 Q0 a 1 1 x\n"), 0, "expands to over 200 times"),
        "spaces.xlsx": (create_workbook(b" " * (1 << 26)), 0, "expands to over 200 times"),
        "far.xlsx": (
            create_workbook(b'<row r="999999999"><c r="XFD999999999"><v>1</v></c></row>'),
            0,
            "a cell lies beyond",
        ),
        "rows.parquet": (create_parquet(10_000_000, "a"), 0, "expands to over 200 times"),
        "repeats.parquet": (create_parquet(1000, "a" * 10_000_000), 0, "expands to over 200 times"),
    }
    for name, (start, size, _) in cases.items():
        with (tmp_path / name).open("wb") as file:
            file.write(start)
            file.truncate(max(size, len(start)))

    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *cases]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert process.stderr.count("Traceback") == 0, process.stderr
    for (name, (*_, message)), line in zip(cases.items(), process.stdout.splitlines(), strict=True):
        bytes_read, record_count, error = json.loads(line)
        assert error.startswith(name)
        assert message in error
        # The text limit is 32 Mi characters. A gzip bomb has about 10 MiB, and may expand to 8 MiB before it is seen.
        assert bytes_read < (MIB if name.endswith(".gz") else 35 * MIB), name
        assert record_count < 10 * MIB // 23, name  # The shortest record above has 23 bytes.


@pytest.mark.parametrize("parser", fuzz.PARSERS)
def test_readers_raise_only_input_error_on_corrupted_files(tmp_path, parser):
    assert sum(fuzz.run_case(parser, seed, tmp_path) for seed in range(30)) < 30
