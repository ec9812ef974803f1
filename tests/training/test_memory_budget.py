import subprocess
import sys
from types import SimpleNamespace

import pytest
from models import MINILM, TINY

from lcerank.data import Corpus, Groups
from lcerank.nn.backends.host_memory import get_free_host_memory
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.training.replicas import ModelReplicas


@pytest.mark.parametrize(
    "files",
    [
        {  # cgroup v2: the limit is on a parent group, and the page cache is reclaimable.
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/job/memory.max": "max\n",
            "sys/fs/cgroup/pod/job/memory.stat": "anon 100\nfile 0\n",
            "sys/fs/cgroup/pod/memory.max": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 2000\nfile 2900\n",
        },
        {  # cgroup v1: Docker mounts the container's group as the root.
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4000\n",
            "sys/fs/cgroup/memory/memory.stat": "cache 2000\ntotal_rss 1000\n",
        },
    ],
)
def test_free_memory_respects_cgroup_limits(tmp_path, files):
    assert get_free_host_memory(tmp_path) > 10**6
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_free_host_memory(tmp_path) == 3000


def test_token_capacity_decreases_with_less_memory_or_more_processes(monkeypatch):
    backend = select_backend(load_checkpoint(TINY).config, "cpu", "auto", 1)

    def estimate_capacity(free_bytes, processes=1):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=free_bytes))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
        return backend.estimate_token_capacity(replica_count=2)

    assert [
        estimate_capacity(10**12),
        estimate_capacity(10**8),
        estimate_capacity(10**8, processes=4),
        estimate_capacity(-1),
    ] == [8192, 2048, 512, 1]


def test_replica_count_is_limited_by_gradient_memory(monkeypatch):
    checkpoint = load_checkpoint(TINY)  # 17.5 MB.
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=250 * 10**6))
    backend = select_backend(checkpoint.config, "cpu", "auto", 4)
    assert len(ModelReplicas(checkpoint.weights, backend, examples_per_step=32, weight_decay=0).encoders) == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_train_needs_under_3_gb_for_minilm_with_128_pairs_of_512_tokens(tmp_path):
    corpus = Corpus.from_documents({str(i): f"document {i} " + "the river runs on " * 150 for i in range(128)})
    Groups(corpus, ["q"], ["where does the river run"], [[0]], [range(1, 128)]).save(tmp_path / "groups")
    program = (
        "import sys; from lcerank.cli import main; assert not main(sys.argv[1:]); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    command = f"train groups -o m --model {MINILM} --group-size 128 --max-length 512 --max-groups 1 --device cpu"
    peak_bytes = int(subprocess.check_output([sys.executable, "-c", program, *command.split()], cwd=tmp_path)) * 1024
    print(f"Peak memory: {peak_bytes / 1e9:.2f} GB")
    assert peak_bytes < 3e9
