"""Structural rules of the source tree that import-linter's contracts cannot express."""

import inspect
import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import lcerank
from lcerank import distributed

PACKAGE_DIRECTORY = Path(lcerank.__file__).parent
SOURCES = {
    path.relative_to(PACKAGE_DIRECTORY).as_posix(): path.read_text(encoding="utf-8")
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}
DEVICE_INSPECTION = re.compile(
    r"torch\.(cuda|mps|accelerator|backends)\b|\.is_(cuda|mps|cpu)\b|device\.type\b( [=!in]\S+)?"
)


def test_files_form_no_import_cycle():
    graph = grimp.build_graph("lcerank", cache_dir=None)  # Includes function-level and TYPE_CHECKING imports.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    sorted_modules = list(TopologicalSorter(imports).static_order())  # CycleError lists the modules of a cycle.

    assert len(sorted_modules) == len(SOURCES)


def test_only_backends_inspect_devices():
    matches = {
        (path, match[0])
        for path, source in SOURCES.items()
        if not path.startswith("nn/backends/")
        for match in DEVICE_INSPECTION.finditer(source)
    }

    assert matches == {
        # NCCL requires each process to select its GPU when the process group is created, before any backend exists.
        ("distributed/process_group.py", "torch.cuda"),
        # The device type is passed to `torch.autocast`, or stored in a job key. Nothing branches on it.
        ("nn/architectures/transformers_fallback.py", "device.type"),
        ("reranking/finetuning/task.py", "device.type"),
        ("retrieval/hdct/task.py", "device.type"),
        ("retrieval/tuned_dense/training.py", "device.type"),
        ("workflows/fit/job.py", "device.type"),
    }


def test_public_functions_have_inspectable_signatures():
    exported = [getattr(module, name) for module in (lcerank, distributed) for name in module.__all__]
    functions = list(filter(inspect.isfunction, exported))

    assert {lcerank.demo, distributed.sharded} <= set(functions)
    assert all(isinstance(inspect.signature(function), inspect.Signature) for function in functions)
