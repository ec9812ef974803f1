"""Interruption and resumption of `fit` and `rerank`."""

import errno

import pytest
from workflows.toy_collection import CORPUS, QUERIES, RERANKER, fit_toy_collection, write_toy_collection

import lcerank
from lcerank.cli import main
from lcerank.errors import InputError
from lcerank.reranking.scorer import Scorer
from lcerank.training import loop

SETTINGS = {"max_groups": 16, "learning_rate": 1e-3, "save_every": 1}
FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


class CallCounter:
    """Counts the calls of a method, and raises KeyboardInterrupt on call number `fail_at`."""

    def __init__(self, monkeypatch, owner, name):
        self.count, self.fail_at, original = 0, None, getattr(owner, name)

        def count_call(*arguments, **keywords):
            self.count += 1
            if self.count == self.fail_at:
                raise KeyboardInterrupt
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, count_call)


def patch_to_raise(monkeypatch, name, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(name, raise_error)


def read_results(output_directory):
    return {
        name: (output_directory / name).read_bytes()
        for name in ("model/model.safetensors", "runs/tuned.trec", "runs/final.trec")
    }


def test_fit_resumes_to_same_result_after_interrupt_and_full_disk(tmp_path, monkeypatch):
    fit_toy_collection(tmp_path / "reference", **SETTINGS)
    steps = CallCounter(monkeypatch, loop, "train_step")
    steps.fail_at = 3
    with pytest.raises(KeyboardInterrupt):
        fit_toy_collection(tmp_path / "out", **SETTINGS)
    steps.fail_at = None
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch_to_raise(patch, "lcerank.workflows.fit.output.render_html_report", FULL_DISK)
        fit_toy_collection(tmp_path / "out", **SETTINGS)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.unfinished", "reference"]

    fit_toy_collection(tmp_path / "out", **SETTINGS)

    assert steps.count == 4 + 1  # Only the step that was interrupted runs twice.
    assert read_results(tmp_path / "out") == read_results(tmp_path / "reference")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "reference"]


@pytest.mark.parametrize("changed", ["document", "first stage"])
def test_fit_does_not_resume_when_inputs_changed(tmp_path, monkeypatch, changed):
    corpus, hit_count = dict(CORPUS), 5

    def search(text):
        return {f"{text.split()[0]}-{index}": -index for index in range(hit_count)}

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch_to_raise(patch, "lcerank.workflows.fit.job.select_model", KeyboardInterrupt)
        fit_toy_collection(tmp_path / "out", corpus=corpus, retriever=search)
    if changed == "document":
        corpus["otter-1"] = "Draft: the otter swims."
    else:
        hit_count = 4
    steps = CallCounter(monkeypatch, loop, "train_step")

    fit_toy_collection(tmp_path / "out", corpus=corpus, retriever=search)

    assert steps.count == 2


def test_fit_raises_when_output_is_locked_by_another_job(tmp_path):
    def search(_):
        fit_toy_collection(tmp_path / "out")

    with pytest.raises(InputError, match="Another run is writing"):
        fit_toy_collection(tmp_path / "out", retriever=search)


@pytest.fixture
def run_rerank(tmp_path, monkeypatch):
    """Run `lcerank rerank` on a run of five blocks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lcerank.reranking.reranker.PAIRS_PER_BLOCK", 20)
    write_toy_collection(tmp_path / "data")
    index = lcerank.Index.build(lcerank.Corpus.from_documents(CORPUS))
    index.search(dict(list(QUERIES.items())[:20])).write("run.trec")
    return lambda flags: main(
        f"rerank {RERANKER} --run run.trec --corpus data --queries data/queries.jsonl {flags}".split()
    )


def test_resumed_rerank_scores_only_unfinished_blocks(run_rerank, tmp_path, monkeypatch):
    run_rerank("-o reference.trec")
    blocks = CallCounter(monkeypatch, Scorer, "score_in_chunks")
    blocks.fail_at = 4
    assert run_rerank("-o out.trec") == 130
    truncated_file = min(tmp_path.glob("out.trec.unfinished/*/*/*"))
    truncated_file.write_bytes(truncated_file.read_bytes()[:7])

    assert run_rerank("-o out.trec") == 0

    assert blocks.count == 4 + 3
    assert (tmp_path / "out.trec").read_text() == (tmp_path / "reference.trec").read_text()
    assert not (tmp_path / "out.trec.unfinished").exists()


def test_cached_scores_are_reused_only_for_same_model_and_texts(tmp_path):
    corpus, run = lcerank.Corpus.from_documents(CORPUS), lcerank.Run.from_dict({"q": {"otter-0": 2, "fox-1": 1}})
    edited = lcerank.Corpus.from_documents(CORPUS | {"fox-1": "Otters."})
    full_length_model, truncating_model = lcerank.Reranker.load(RERANKER), lcerank.Reranker.load(RERANKER, max_length=8)

    for model, documents, text in (
        (full_length_model, corpus, "otter"),
        (truncating_model, corpus, "otter"),
        (full_length_model, edited, "otter"),
        (full_length_model, corpus, "fox"),
    ):
        cached, uncached = (
            model.rerank(run, documents, {"q": text}, work=work_directory).to_dict()
            for work_directory in (tmp_path, None)
        )
        assert cached == uncached
