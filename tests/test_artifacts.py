import gzip
import os
import shutil
from pathlib import Path

import pytest

from lcerank.errors import InputError
from lcerank.storage import manifest
from lcerank.storage.artifacts import (
    check_output,
    check_output_file,
    read_manifest,
    replace_files,
    write_artifact,
    write_file,
)


def save_artifact(path, text="one", kind="model", version=1, overwrite=False):
    with write_artifact(path, kind, version, {}, overwrite) as directory:
        (directory / "inner").mkdir()
        (directory / "inner" / "weights").write_text(text)


def test_output_appears_only_when_complete_with_manifest_written_last(tmp_path):
    output, metadata = tmp_path / "new" / "out", {}
    with write_artifact(output, "model", 2, metadata) as directory:
        (directory / "weights").write_text("w")
        metadata["steps"] = 7
        assert not output.exists()

    assert read_manifest(output, "model", 2)["steps"] == 7
    assert list(output.parent.iterdir()) == [output]


def test_interrupted_overwrite_leaves_only_old_output(tmp_path):
    save_artifact(tmp_path / "out")
    with (
        pytest.raises(KeyboardInterrupt),
        write_artifact(tmp_path / "out", "model", 1, {}, overwrite=True) as directory,
    ):
        (directory / "partial").write_text("")
        raise KeyboardInterrupt

    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert (tmp_path / "out/inner/weights").read_text() == "one"


def test_output_is_replaced_only_with_overwrite(tmp_path):
    save_artifact(tmp_path)
    (tmp_path / ".DS_Store").write_text("")
    with pytest.raises(InputError, match="--overwrite"):
        save_artifact(tmp_path, "two")
    save_artifact(tmp_path, "three", overwrite=True)

    assert (tmp_path / "inner/weights").read_text() == "three"


@pytest.mark.parametrize("name", ["notes.md", "inner/notes.md", ".git/HEAD"])
def test_overwrite_raises_on_added_file(tmp_path, name):
    save_artifact(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user content")

    with pytest.raises(InputError, match=name):
        save_artifact(tmp_path, overwrite=True)
    assert (tmp_path / name).read_text() == "user content"


def test_output_and_user_file_survive_when_path_is_created_concurrently(tmp_path):
    output = tmp_path / "out"
    with pytest.raises(InputError, match="finished output is in") as error, write_artifact(output, "model", 1, {}):
        output.mkdir()
        (output / "notes.md").write_text("user content")

    (fallback_path,) = set(tmp_path.iterdir()) - {output}
    assert fallback_path.name in str(error.value)
    assert read_manifest(fallback_path, "model", 1)
    assert (output / "notes.md").read_text() == "user content"


def test_check_output_raises_on_foreign_path_despite_overwrite(tmp_path, monkeypatch):
    save_artifact(tmp_path / "index", kind="index")
    (tmp_path / "file").write_text("")
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    for path, message in {
        "../index": "contains a saved index",
        "../index/inner": "did not write, for example 'weights'",
        "../file": "is a file",
        "../file/out": "Cannot write",
        ".": "current directory",
    }.items():
        with pytest.raises(InputError, match=message):
            check_output(path, "model", overwrite=True)


def test_symlinked_output_remains_symlink(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "out").symlink_to(tmp_path / "disk")
    save_artifact(tmp_path / "out")

    assert (tmp_path / "out").is_symlink()
    assert (tmp_path / "disk/inner/weights").exists()


def test_read_manifest_raises_on_other_kind_newer_version_or_plain_directory(tmp_path):
    save_artifact(tmp_path / "out", version=3)

    with pytest.raises(InputError, match="contains a saved model, not a saved index"):
        read_manifest(tmp_path / "out", "index", 3)
    with pytest.raises(InputError, match=r"format 3.*latest supported format is 2"):
        read_manifest(tmp_path / "out", "model", 2)
    with pytest.raises(InputError, match="not a saved model"):
        read_manifest(tmp_path, "model", 3)


def test_write_file_gzips_by_suffix_and_replaces_atomically_with_overwrite(tmp_path):
    path = tmp_path / "run.gz"
    with write_file(path) as stream:
        stream.write("é\n")
    with pytest.raises(InputError, match="--overwrite"):
        check_output_file(path)
    with pytest.raises(KeyboardInterrupt), write_file(path, overwrite=True) as stream:
        stream.write("partial")
        raise KeyboardInterrupt

    assert gzip.decompress(path.read_bytes()) == "é\n".encode()
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(InputError, match="is a directory"):
        check_output_file(tmp_path, overwrite=True)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("inner/weights", lambda text: text[:-1], "2 bytes instead of 3"),
        ("inner/weights", str.upper, "altered"),
        ("inner/weights", None, "missing"),
        ("lcerank.json", lambda text: text.replace('"version": 1', '"version": 1, "depth": 5'), "altered"),
        ("lcerank.json", lambda text: text[:-9], ""),
    ],
)
def test_read_manifest_names_truncated_altered_or_missing_file(tmp_path, name, corrupt, message):
    save_artifact(tmp_path)
    path = tmp_path / name
    path.write_text(corrupt(path.read_text())) if corrupt else path.unlink()

    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_manifest(tmp_path, "model", 1)


def test_read_manifest_accepts_edited_model_card_in_copied_directory(tmp_path):
    with write_artifact(tmp_path / "a", "model", 1, {"by_number": {2: "x", 10: "y"}}) as directory:
        (directory / "README.md").write_text("generated")
    (tmp_path / "a/README.md").write_text("the user's")

    assert read_manifest(shutil.copytree(tmp_path / "a", tmp_path / "b"), "model", 1)["by_number"]["10"] == "y"


def test_large_file_is_hashed_only_when_modification_time_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "_MAX_ALWAYS_HASHED_BYTES", 2)
    save_artifact(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "_compute_file_checksum", lambda path: pytest.fail(f"{path} was read"))
        read_manifest(tmp_path, "model", 1)

    os.utime(tmp_path / "inner/weights", (0, 0))
    read_manifest(tmp_path, "model", 1)
    (tmp_path / "inner/weights").write_text("two")
    with pytest.raises(InputError, match="altered"):
        read_manifest(tmp_path, "model", 1)


def test_output_is_fsynced_before_rename(tmp_path, monkeypatch):
    synced_inodes = {}
    monkeypatch.setattr(
        os, "fsync", lambda file: synced_inodes.update({os.fstat(file).st_ino: (tmp_path / "out").exists()})
    )
    save_artifact(tmp_path / "out")

    expected = {path.stat().st_ino: False for path in tmp_path.rglob("*")}
    assert synced_inodes == expected | {tmp_path.stat().st_ino: True}


def test_check_output_keeps_active_staging_directory(tmp_path):
    with write_artifact(tmp_path / "out", "model", 1, {}) as directory:
        (directory / "weights").write_text("w")
        check_output(tmp_path / "out", "model")

    assert (tmp_path / "out/weights").exists()


def write_nested_artifact(path):
    with write_artifact(path, "fit", 1, {}, overwrite=True) as directory:
        (directory / "report.json").write_text("{}")
        with write_artifact(directory / "model", "model", 1, {}) as model_directory:
            (model_directory / "README.md").write_text("card")
            save_artifact(model_directory / "head")


def read_backups(parent_directory):
    return {
        name: (backup_directory / name).read_bytes()
        for backup_directory in parent_directory.glob("edited-*")
        for name in manifest.list_files(backup_directory)
    }


@pytest.mark.parametrize("is_released_output", [False, True])
def test_overwrite_backs_up_whichever_file_was_edited(tmp_path, capsys, is_released_output):
    original = Path(__file__).with_name("stored") / "1/fit" if is_released_output else tmp_path / "original"
    if not is_released_output:
        write_nested_artifact(original)

    for case_index, name in enumerate(manifest.list_files(original)):
        output = shutil.copytree(original, tmp_path / str(case_index) / "out")
        content = (output / name).read_bytes()
        edited = content.replace(b'"kind"', b'"note": 1, "kind"') if name.endswith("lcerank.json") else content[::-1]
        (output / name).write_bytes(edited if edited != content else content + b"!")
        expected = (output / name).read_bytes()

        write_nested_artifact(output)

        assert read_backups(output.parent)[name] == expected
        assert name in capsys.readouterr().err


def test_overwrite_backs_up_only_files_without_checksum_when_nothing_was_edited(tmp_path):
    output = shutil.copytree(Path(__file__).with_name("stored") / "1/fit", tmp_path / "out")

    write_nested_artifact(output)
    write_nested_artifact(output)

    assert list(read_backups(tmp_path)) == ["model/README.md"]
    assert len(list(tmp_path.iterdir())) == 2


def test_overwrite_backs_up_nested_artifact_that_was_replaced(tmp_path):
    write_nested_artifact(tmp_path / "out")
    save_artifact(tmp_path / "out/model/head", "retrained", overwrite=True)

    write_nested_artifact(tmp_path / "out")

    assert read_backups(tmp_path)["model/head/inner/weights"] == b"retrained"


def test_replace_files_backs_up_only_edited_versions(tmp_path):
    output = tmp_path / "out"
    save_artifact(output)
    replace_files(output, {"report.md": "first", "report.json": "1"})
    (output / "report.md").write_text("edited")

    replace_files(output, {"report.md": "second", "report.json": "2"})

    assert read_backups(tmp_path) == {"report.md": b"edited"}
    assert (output / "report.md").read_text() == "second"
    assert read_manifest(output, "model", 1)
