import pytest

import workbench as wb
from workbench.backends.cpu.backend import CpuBackend
from workbench.backends.cpu.topology import default_threads


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"sys/fs/cgroup/cpu.max": "765000 100000"}, 7),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 96),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "300000 100000"}, 3),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 96),
    ],
)
def test_threads_follow_the_cgroup_quota(files, threads, tmp_path):
    assert default_threads(machine(tmp_path, files), set(range(96))) == threads


def test_threads_follow_affinity_and_physical_cores(tmp_path):
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
    }
    assert default_threads(machine(tmp_path, siblings), set(range(8))) == 4
    assert default_threads(tmp_path, {0, 4, 1}) == 2


def test_without_a_compiler_the_message_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(wb.WorkbenchError, match="C compiler.*build-essential"):
        CpuBackend("cpu")
