"""Small MS MARCO files in the official, ir_datasets and luyug/Reranker formats."""

import gzip
import json
from pathlib import Path

import pytest

from lcerank import mine
from lcerank.data import Corpus, Dataset, Groups, Run, TokenIds
from lcerank.errors import InputError

DOCS = [(f"D{i}", f"http://example.org/{i}", f"Title {i}" * (i % 3 > 0), f'"Body {i}' * (i > 0)) for i in range(9)]
SPLITS = {"train": range(6), "dev": range(6, 9)}


@pytest.fixture
def msmarco_directory(tmp_path):
    files = {"docs.tsv": ["\t".join(doc) for doc in DOCS]}
    for split, ids in SPLITS.items():
        files[f"doc{split}-queries.tsv"] = [f"{i}\twhat is {i}" for i in ids]
        files[f"doc{split}-qrels.tsv"] = [f"{i} 0 D{i} 1" for i in ids]
        files[f"doc{split}-top100"] = [
            f"{i} Q0 D{j} {j + 1} -{j}.5 IndriQueryLikelihood" for i in ids for j in range(9)
        ]
    for name, lines in files.items():
        (tmp_path / f"msmarco-{name}.gz").write_bytes(gzip.compress("\n".join(lines).encode() + b"\n"))
    return tmp_path


def assert_matches_fixture(dataset, run):
    assert [
        tuple(row[name] for name in ("id", "url", "title", "text")) for row in dataset.corpus.table.to_pylist()
    ] == DOCS
    assert dataset.dev == {str(i): {f"D{i}": 1} for i in SPLITS["dev"]}
    assert {*dataset.train, *dataset.test} == {*map(str, SPLITS["train"])}
    assert dataset.queries == {str(i): f"what is {i}" for i in range(9)}
    assert mine(run, dataset.train, dataset.corpus, dataset.queries).negatives.sizes.tolist() == [8] * 5


def test_dataset_reads_directory_of_official_files(msmarco_directory):
    assert_matches_fixture(Dataset.read(msmarco_directory), Run.read(msmarco_directory / "msmarco-doctrain-top100.gz"))


def test_dataset_reads_ir_datasets_name(msmarco_directory, monkeypatch):
    monkeypatch.setenv("IR_DATASETS_HOME", str(msmarco_directory / "home"))
    monkeypatch.chdir(msmarco_directory)
    ir_datasets = pytest.importorskip("ir_datasets")
    from ir_datasets.datasets.msmarco_document import MsMarcoDocument
    from ir_datasets.formats import TrecQrels, TrecScoredDocs, TsvDocs, TsvQueries
    from ir_datasets.util import GzipExtract, LocalDownload

    def open_local_file(name):
        return GzipExtract(LocalDownload(msmarco_directory / f"msmarco-{name}.gz"))

    monkeypatch.setattr(ir_datasets, "registry", ir_datasets.util.Registry())
    docs = TsvDocs(open_local_file("docs.tsv"), MsMarcoDocument)
    ir_datasets.registry.register("toy", ir_datasets.Dataset(docs))
    for split in SPLITS:
        handlers = (
            TsvQueries(open_local_file(f"doc{split}-queries.tsv")),
            TrecQrels(open_local_file(f"doc{split}-qrels.tsv"), {}),
        )
        dataset = ir_datasets.Dataset(docs, *handlers, TrecScoredDocs(open_local_file(f"doc{split}-top100")))
        ir_datasets.registry.register(f"toy/{split}", dataset)

    assert_matches_fixture(Dataset.read("toy"), Run.read("toy/train"))
    assert list(Dataset.read("toy/train", test_qrels="toy/dev").test) == ["6", "7", "8"]
    with pytest.raises(InputError, match="toy/trian does not exist, as a path or as an ir_datasets name"):
        Dataset.read("toy/trian")
    (msmarco_directory / "toy").mkdir()
    with pytest.raises(InputError, match=r"toy/train does not exist\. Check the path"):
        Corpus.read("toy/train")


def format_group_line(query, positive, *negatives):
    pos, neg = ([{"pid": f"D{ids[0]}", "passage": ids} for ids in passages] for passages in ([positive], negatives))
    return json.dumps({"qry": {"qid": f"q{query[0]}", "query": query}, "pos": pos, "neg": neg}) + "\n"


def test_groups_preserve_token_ids_on_read_and_save(file, tmp_path):
    groups = Groups.read(file(format_group_line([7, 8], [9, 102, 10], [11], [12, 12]), "train.group.json"))
    groups.save(tmp_path / "saved")

    for loaded_groups in groups, Groups.read(tmp_path / "saved"):
        ((query, rows),) = loaded_groups.sample_groups(0, 0, 1, 3)
        texts = [query, *loaded_groups.corpus.get_texts([rows[0], *sorted(rows[1:])])]
        assert all(isinstance(text, TokenIds) for text in texts)
        assert [text.ids.tolist() for text in texts] == [[7, 8], [9, 102, 10], [11], [12, 12]]
        assert loaded_groups.query_ids == ["q7"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (format_group_line([7], [1.5], [2]), "line 2: .* not of token ids"),
        (format_group_line([7], [-1], [2]), "line 2: .* not of token ids"),
        ('{"qry": "why", "pos": "a", "neg": "b"}', "line 2: token ids are mixed with texts"),
    ],
)
def test_groups_raise_on_invalid_token_ids(file, line, message):
    with pytest.raises(InputError, match=message):
        Groups.read(file(format_group_line([1], [2], [3]) + line))


def test_training_on_token_ids_and_on_texts_produces_equal_weights(file, tmp_path):
    from tokenizers import Tokenizer

    from lcerank import Recipe, train

    model = Path(__file__).parents[1] / "stored/1/fit/model"
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    rows = [("which otter", "otter river", "the newt", "vole"), ("which pond", "by the pond", "marsh", "heron")]
    ids = [[tokenizer.encode(text, add_special_tokens=False).ids for text in row] for row in rows]
    sources = {
        "ids": file("".join(format_group_line(*row) for row in ids)),
        "text": [{"query": query, "pos": pos, "neg": neg} for query, pos, *neg in rows],
    }
    for name, source in sources.items():
        train(Groups.read(source), tmp_path / name, Recipe(model=str(model), max_groups=8, precision="fp32"), threads=1)

    initial_weights, id_weights, text_weights = (
        (path / "model.safetensors").read_bytes() for path in (model, tmp_path / "ids", tmp_path / "text")
    )
    assert id_weights == text_weights != initial_weights
