"""Fuzz the readers with mutated files. Each must parse its input or raise InputError.

python tests/fuzz.py --seconds 600 [--seed N] [PARSER ...]
"""

import argparse
import gzip
import io
import itertools
import math
import random
import sys
import tempfile
import time
import traceback
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from lcerank import progress
from lcerank.data import Corpus, Dataset, Groups, Run, read_qrels, read_queries
from lcerank.errors import InputError
from lcerank.storage.artifacts import read_manifest, write_artifact

MAX_CPU_SECONDS = 2  # Per file of at most a few megabytes. Only a command-line run applies it.
TOKENS = [
    *(bytes([byte]) for byte in b"\t\n\r ,;|\"'#<>/{}[]:\\&-.01e\0\xff\x1c\x0c"),
    *(token.encode() for token in ["\ufeff", "\u2028", "\x85", "␣", "␛", "␛d800", "长", "٣", "²", "İ"]),
    *b'"" null NaN true 1e999 -1 0.5 99999999999999999999 \\ud800 \\u0000 [] {}'.split(),
    *b"sep=; --- &#xd800; &#99999999999;".split(),
    *b"id _id text title query qid docid grade score rank pos neg qry passage parent split none Q0".split(),
    *b"<DOC> </DOC> <DOCNO> <TEXT> <top> </top> <num> <title> <!-- XFD1048576 <row> <c>".split(),
]


def check_corpus(path):
    parsed = Corpus.read(path)
    assert all(parsed.ids.to_pylist())
    assert len(parsed.get_texts(range(len(parsed)))) == len(set(parsed.ids.to_pylist()))


def check_run(path):
    parsed = Run.read(path)
    parsed.write(path.with_name("rewritten"), overwrite=True)
    reparsed = Run.read(path.with_name("rewritten"))
    assert [list(hits) for hits in reparsed.to_dict().values()] == [list(hits) for hits in parsed.to_dict().values()]


def check_groups(path):
    for query, rows in (parsed := Groups.read(path)).sample_groups(0, 0, 2, 3):
        assert len(rows) > 1
        assert not parsed.corpus.is_tokenized or all(len(text.ids) for text in (query, *parsed.corpus.get_texts(rows)))


@cache
def create_workbook_members():
    import openpyxl

    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in ["Title"], [], ["id", "text", "qid", "grade"], [1, "a", "q", 1], ["b", "c d", "q", 0.0]:
        book.active.append(row)
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "theme" not in name and "Props" not in name}


def mutate_workbook(rng):
    members, file = create_workbook_members(), io.BytesIO()
    target_name = rng.choice([*members, *["xl/worksheets/sheet1.xml"] * 10])
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), mutate_bytes(data, rng) if name == target_name else data)
    return file.getvalue()


@cache
def create_parquet():
    import pyarrow as pa
    import pyarrow.parquet as pq

    file = io.BytesIO()
    pq.write_table(pa.table({"id": [1, 2], "text": ["a", None], "tags": [["x"], []]}), file, store_schema=False)
    return file.getvalue()


@cache
def create_manifest():
    with tempfile.TemporaryDirectory() as directory:
        with write_artifact(Path(directory, "out"), "model", 1, {}) as staged:
            (staged / "README.md").write_text("")
        return Path(directory, "out/lcerank.json").read_bytes()


TABLES = [
    'My title\t\nid\ttitle\ttext\n1\t"a ""b"""\t"two\n\nlines\there"\n2\t\tplain\n',
    'D1\thttp://a\tt\t"open\nD2\thttp://b\t\tshut"\n',
    "1\tone text\n2\tanother\n",
    "qid\tdocid\tgrade\trank\n1\ta\t1\t1\n1\tb\tno\t2\n",
    "query\ttext\tgrade\tsplit\nwhy\ta\t1\ttrain\nwhy\tb\t0\t\nhow\tb\t2\tdev\nwho\tc\t1\ttest\n",
    "why\ta\tb\nhow\tb\tc\nwho\tc\ta\n",
]
JSONS = [
    '{"_id": "1", "title": "t", "text": "a", "metadata": {}}\n{"_id": 2, "text": null}\n',
    '[{"qid": 1, "docid": "a", "score": 2, "text": "x"},\n {"qid": 1, "docid": "b", "score": 1, "text": "y"}]',
    '{"a": {"x": 1, "text": 2}, "b": {"text": 0}}',
    '{"id": {"0": "a"}, "text": {"0": "b"}}',
    '{"query": ["a", "b", "c"], "text": ["d", "e", "f"], "id": [1, 2, 3]}',
    '{"data": [{"id": 1, "text": "a"}]}',
    '{"query": "why", "pos": ["a"], "neg": ["b", {"docid": 1, "title": "t", "text": "c"}]}\n',
]
TOKEN_IDS = (
    '{"qry": {"qid": 1, "query": [1, 2]}, "pos": [{"pid": "a", "passage": [3]}], "neg": [{"passage": [4, 5]}]}\n'
)
SGML = [
    "<DOC>\n<DOCNO> 1 </DOCNO>\n<HEAD>h</HEAD><TEXT>a &amp; <P>b</TEXT>\n</DOC>\n<!-- c -->\n<DOC id='2'>d</DOC>\n",
    "<top>\n<num> Number: 051\n<title> Topic: a\n<desc> b\n</top>\n<topic number='2'><query>c</query></topic>\n",
]
RUNS = [
    "# c\n1 Q0 a 1 2.5 x\n1 Q0 b␣c 2 1e-2 x y\n2\tQ0\ta b\t1\t-1\tx\n",
    "1\ta\t1\n1\tb\t2\n",
    "qid docid rank\n1 a 1\n",
]
NESTED_JSONS = [
    '{"data": [{"title": "t", "paragraphs": [{"context": "a", "qas": '
    '[{"id": 1, "question": "why", "answers": []}, {"id": 2, "question": "how", "answers": [{}]}]}]}]}',
    '{"id": "1", "context": "a", "question": "why", "answers": {"text": ["a"], "answer_start": [0]}}\n',
    '{"queries": {"q": "why"}, "corpus": {"a": "b", "c": "d"}, "relevant_docs": {"q": ["a"]}}',
    '[{"data": {"query": "why", "text": "a"}, "annotations": [{"result": '
    '[{"from_name": "rel", "type": "choices", "value": {"choices": ["yes"]}}]}]}]',
]
RANKLIB = ["# qid:1: why*1\n2 qid:1 1:0.5 # a\twhy\n0 qid:1 # b\n", "1 qid:1 1:2 #docid = a inc = 1\n"]
ALL_READERS = [check_corpus, read_queries, read_qrels, check_run, check_groups, Dataset.read]


def create_mutator(*samples):
    return lambda rng: mutate_bytes(rng.choice(samples).encode(), rng)


# For each parser: the file name, a function that creates mutated content, and the readers to call.
PARSERS = {
    "tsv": ("a.tsv", create_mutator(*TABLES), ALL_READERS),
    "csv": (
        "a.csv",
        create_mutator(*(table.replace("\t", delimiter) for table in TABLES for delimiter in ",;")),
        ALL_READERS,
    ),
    "json": ("a.json", create_mutator(*JSONS), ALL_READERS),
    "nested-json": ("a.json", create_mutator(*NESTED_JSONS), ALL_READERS),
    "ranklib": ("a.txt", create_mutator(*RANKLIB), ALL_READERS),
    "token-ids": ("a.jsonl", create_mutator(TOKEN_IDS * 2), [check_groups]),
    "sgml": ("a.trec", create_mutator(*SGML), [check_corpus, read_queries]),
    "qrels": (
        "qrels",
        create_mutator("# c\n1 0 a 1\n1 0 b␣c 0\n2\t0\ta b\t-1\n", '"1"\t"a"\t1\n2\tb\t2\n'),
        [read_qrels],
    ),
    "run": ("run", create_mutator(*RUNS), [check_run]),
    "markdown": ("a.md", create_mutator("---\na: b\n---\n\n# Title\ntext\n"), [lambda path: check_corpus(path.parent)]),
    "gzip": ("a.gz", lambda rng: mutate_bytes(gzip.compress(TABLES[0].encode(), mtime=0), rng), [check_corpus]),
    "xlsx": ("a.xlsx", mutate_workbook, [check_corpus, read_qrels]),
    "parquet": ("a.parquet", lambda rng: mutate_bytes(create_parquet(), rng), [check_corpus]),
    "manifest": (
        "lcerank.json",
        lambda rng: mutate_bytes(create_manifest(), rng),
        [lambda path: read_manifest(path.parent, "model", 1)],
    ),
}


def mutate_bytes(data, rng):
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        start = rng.randint(0, len(data))
        end = start + rng.choice([0, 0, 0, 0, 1, 1, 1, 3, 10, len(data)])
        copy_offset = rng.randint(0, len(data))
        replacement = rng.choice(
            [b"", rng.randbytes(1), data[copy_offset : copy_offset + 12], *rng.choices(TOKENS, k=4)]
        )
        repeat_count = 20_000 if rng.random() < 0.01 else 1  # Long repeats expose regular expressions that backtrack.
        data = data[:start] + replacement * repeat_count + data[end:]
    return data


def run_case(parser, seed, directory, max_seconds=math.inf):
    """Return whether any reader of `parser` accepted the mutated file that `seed` determines."""
    name, create_input, readers = PARSERS[parser]
    rng = random.Random(f"{parser} {seed}")
    (directory / name).write_bytes(create_input(rng))
    is_accepted = False
    for reader in readers:
        start_time = time.process_time()
        with suppress(InputError):
            reader(directory / name)
            is_accepted = True
        assert time.process_time() - start_time < max_seconds, f"{reader.__name__} exceeded {max_seconds} s"
    return is_accepted


def fuzz_parser(parser, seconds, first_seed):
    outcomes, failures = [], set()
    deadline = time.process_time() + seconds
    with tempfile.TemporaryDirectory() as directory:
        for seed in itertools.takewhile(lambda _: time.process_time() < deadline, itertools.count(first_seed)):
            try:
                outcomes.append(run_case(parser, seed, Path(directory), MAX_CPU_SECONDS))
            except Exception as error:
                location = traceback.format_tb(error.__traceback__)[-1]
                if location not in failures:
                    print(f"{parser}, --seed {seed}: {error!r:.200}\n{location}", flush=True)
                failures.add(location)
    print(f"{parser}: {len(outcomes):,} files, {sum(outcomes):,} read, {len(failures)} kinds of failure", flush=True)
    return len(failures)


if __name__ == "__main__":
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("parsers", nargs="*", default=PARSERS, help=", ".join(PARSERS))
    argument_parser.add_argument("--seconds", type=float, default=600, help="CPU time for each parser")
    argument_parser.add_argument("--seed", type=int, default=0)
    arguments = argument_parser.parse_args()
    progress.quiet = True
    sys.exit(sum(fuzz_parser(parser, arguments.seconds, arguments.seed) for parser in arguments.parsers) > 0)
