import pytest

from lcerank.data import Corpus, Dataset, read_queries
from lcerank.errors import InputError
from lcerank.workflows.code_search import write_code_search

SOURCE = '''
class Kettle:
    def boil(self):
        """Bring the water, e.g. for tea, to the
        boil. Then stop.
        """
        def hiss():
            """A nested docstring."""
        return hiss

    def abstract(self):
        """Has no code to be found by."""

if True:
    async def pour():
        """Return the same thing twice."""
        return 1

def fill():
    """return the same thing twice"""
    return 2

def undocumented():
    return 3
'''


def test_write_code_search_strips_docstrings_and_uses_only_unique_summaries(tmp_path):
    for name in "kitchen/__init__.py", "kitchen/tests/a.py", "test/b.py", "site-packages/c.py":
        (tmp_path / "lib" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "lib" / name).write_text(SOURCE)

    write_code_search(tmp_path / "data", tmp_path / "lib")

    corpus = Corpus.read(tmp_path / "data")
    assert corpus.ids.to_pylist() == ["kitchen.Kettle.boil:3", "kitchen.pour:15", "kitchen.fill:19"]
    assert (
        " ".join(corpus.get_texts([0])[0].split()) == "kitchen Kettle boil def boil(self): def hiss(): pass return hiss"
    )
    assert read_queries(tmp_path / "data/queries.jsonl") == {"q1": "Bring the water, e.g. for tea, to the boil."}


def test_write_code_search_creates_splits_with_disjoint_modules(tmp_path):
    write_code_search(tmp_path)

    dataset = Dataset.read(tmp_path)

    def get_top_level_modules(qrels):
        # Use only `module.function:line` ids: a method's id also contains its class.
        names = (document.split(".") for labels in qrels.values() for document in labels)
        return {parts[0] for parts in names if len(parts) == 2}

    train, dev, test = map(get_top_level_modules, (dataset.train, dataset.dev, dataset.test))
    assert min(len(train), len(dev), len(test)) > 0
    assert len(train | dev | test) == len(train) + len(dev) + len(test)
    assert min(len(dataset.dev), len(dataset.test)) > 200
    assert dataset.notes == []


def test_write_code_search_raises_without_source_files(tmp_path):
    with pytest.raises(InputError, match="full Python installation"):
        write_code_search(tmp_path / "data", tmp_path)
