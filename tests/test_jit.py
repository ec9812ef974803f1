import os
import subprocess
import sys


def run_kernel(directory, **environment):
    command = [sys.executable, "-B", "-c", "import entry; print(entry.f(), len(entry.f.stats.cache_hits))"]
    process = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return tuple(map(int, process.stdout.split()))


def write_modules(directory, value):
    (directory / "dependency.py").write_text(f"VALUE = {value}\n")
    if not (directory / "entry.py").exists():
        imports = "from lcerank.jit import compile_kernel\nfrom dependency import VALUE\n"
        (directory / "entry.py").write_text(imports + "@compile_kernel\ndef f():\n    return VALUE\n")


def test_kernel_cache_is_invalidated_when_sibling_file_changes(tmp_path):
    write_modules(tmp_path, 1)
    assert [run_kernel(tmp_path), run_kernel(tmp_path)] == [(1, 0), (1, 1)]
    write_modules(tmp_path, 2)
    assert run_kernel(tmp_path) == (2, 0)


def test_kernel_runs_when_cache_directory_is_unwritable(tmp_path):
    write_modules(tmp_path, 1)
    blocking_file = tmp_path / "__pycache__"
    blocking_file.write_text("A file that blocks creation of the cache directories.")
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocking_file))
    assert run_kernel(tmp_path, **environment) == (1, 0)
