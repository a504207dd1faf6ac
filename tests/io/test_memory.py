from types import SimpleNamespace

import psutil
import pytest

from dipy_nlc.io import memory

GB = 2**30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host with 64 GB free; returns what writes its control groups' files."""
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB)
    )
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ({}, 64),
        (
            {
                "membership": "0::/slurm/job/step",
                "slurm/job/step/memory.max": "max",
                "slurm/job/step/memory.stat": f"anon {GB}",
                "slurm/job/memory.max": 8 * GB,
                "slurm/job/memory.stat": f"anon {2 * GB}\nfile {5 * GB}",
            },
            6,
        ),
        (
            {
                "membership": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a",
                "memory/memory.limit_in_bytes": 4 * GB,
                "memory/memory.stat": f"rss 0\ntotal_rss {GB}",
            },
            3,
        ),
    ],
    ids=["host", "job", "container"],
)
def test_the_tightest_limit_counts(machine, files, left):
    machine(files)
    assert memory.available_memory() == left * GB


def test_a_slurm_request_counts_without_control_groups(machine, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "4096")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert 8 * GB < memory.available_memory() < 16 * GB
