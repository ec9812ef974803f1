"""Each write fails in turn, by a full disk or a kill, and every output must be complete or absent."""

import builtins
import errno
import io
import itertools
import os
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest

from lcerank.data import Corpus, Groups, Run, read_qrels, write_qrels
from lcerank.errors import InputError
from lcerank.storage.artifacts import check_output, read_manifest, write_artifact

resource = pytest.importorskip("resource")

WRITE_CALLS = [(os, name) for name in ("mkdir", "rename", "replace", "fsync")] + [(io, "open"), (builtins, "open")]


def build_corpus(word):
    return Corpus.from_documents({"a": word, "b": "other " * 50})


def create_saver(build):
    def create_writer(word):
        artifact = build(word)
        return lambda path: artifact.save(path, overwrite=True)

    return create_writer


def build_index(word):
    from lcerank import Index

    return Index.build(build_corpus(word), 1)


def create_model_writer(word):
    from models import TINY

    from lcerank.nn.checkpoint import load_checkpoint
    from lcerank.nn.saving import save_model

    checkpoint = load_checkpoint(TINY)
    checkpoint = replace(checkpoint, input_format=replace(checkpoint.input_format, max_length=ord(word[0])))
    return lambda path: save_model(checkpoint, path, True)


# For each kind: a function from a word to a writer, and a reader.
KINDS = {
    "corpus": (create_saver(build_corpus), Corpus.read),
    "groups": (create_saver(lambda word: Groups(build_corpus(word), ["q"], ["why"], [[0]], [[1]])), Groups.read),
    "index": (create_saver(build_index), lambda path: type(build_index("old")).load(path)),
    "model": (create_model_writer, lambda path: read_manifest(path, "model", 99)),
    "run.gz": (lambda word: lambda path: Run.from_dict({"q": {word: 1}}).write(path, overwrite=True), Run.read),
    "qrels": (lambda word: lambda path: write_qrels({"q": {word: 1}}, path, True), read_qrels),
}


def read_contents(path):
    return {file.relative_to(path): file.read_bytes() for file in [path, *path.rglob("*")] if file.is_file()}


@contextmanager
def inject_failure(call_index, fail):
    """Call `fail` before the disk-modifying call with index `call_index`."""
    calls = itertools.count()

    def wrap_call(name, original):
        def wrapper(*arguments, **options):
            mode = options.get("mode", arguments[1] if arguments[1:] else "r") if name == "open" else "w"
            if "w" in mode and next(calls) == call_index:
                fail()
            return original(*arguments, **options)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for module, name in WRITE_CALLS:
            patch.setattr(module, name, wrap_call(name, getattr(module, name)))
        yield calls


def raise_disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def limit_file_size(size):
    """Make the operating system reject any write beyond `size` bytes, in any library."""
    old_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, old_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, old_limits)


@pytest.mark.parametrize("output_exists", [False, True])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind in ("index", "model"))) for kind in KINDS]
)
def test_full_disk_at_any_write_raises_and_leaves_old_or_new_output(tmp_path, kind, output_exists):
    create_writer, read = KINDS[kind]
    old, new, write = tmp_path / "old" / kind, tmp_path / "new" / kind, create_writer("new")
    create_writer("old")(old)
    write(new)
    with inject_failure(-1, raise_disk_full) as calls:
        write(new)
    sizes = {len(data) * quarters // 4 for data in read_contents(new).values() for quarters in (0, 2, 3)}
    failures = [
        *(inject_failure(call_index, raise_disk_full) for call_index in range(next(calls))),
        *map(limit_file_size, sizes),
    ]

    errors = []
    for call_index, failure in enumerate(failures):
        output = tmp_path / str(call_index) / kind
        shutil.copytree(old.parent, output.parent) if output_exists else output.parent.mkdir()
        try:
            with failure:
                write(output)
        except InputError as error:
            errors.append(str(error))
            assert read_contents(output) == (read_contents(old) if output_exists else {})
        else:
            assert read_contents(output) == read_contents(new)
        assert list(output.parent.iterdir()) == [output] * output.exists()
    assert len(errors) > len(sizes)
    assert all(error.startswith("Cannot write") and ".partial" not in error for error in errors)
    assert read(new)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kill_at_any_write_leaves_one_complete_version_and_next_run_cleans_up(tmp_path, monkeypatch):
    def write(path, word):
        with write_artifact(path, "model", 1, {"word": word}, overwrite=True) as directory:
            (directory / "weights").write_text(word)

    monkeypatch.setattr("lcerank.storage.staging._LOCK_TIMEOUT_SECONDS", -1)
    versions = []
    for call_index in itertools.count():
        output = tmp_path / str(call_index) / "out"
        write(output, "old")
        if (child := os.fork()) == 0:
            try:
                with inject_failure(call_index, lambda: os._exit(9)):
                    write(output, "new")
            finally:
                os._exit(0)
        exit_status = os.waitpid(child, 0)[1]
        check_output(output, "model", overwrite=True)

        versions.append((output / "weights").read_text())
        assert read_manifest(output, "model", 1)["word"] == versions[-1]
        assert list(output.parent.iterdir()) == [output]
        if not exit_status:
            break
    assert versions.count("old") > 6
    assert versions == sorted(versions, reverse=True)
