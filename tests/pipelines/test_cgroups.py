"""Containers' limits, read from copies of the files that Linux shows."""

import pytest

from pipelines.system import cgroups, cores, memory

GIB = 2**30
V1 = "30 25 0:26 {0} /sys/fs/cgroup/{1} rw shared:9 - cgroup cgroup rw,{1}\n"
V2 = "30 25 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"


def version_1(top, folder):
    return (
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n",
        V1.format(top, "memory") + V1.format(top, "cpu,cpuacct"),
        {
            "memory/memory.limit_in_bytes": 9223372036854771712,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            f"memory/{folder}memory.limit_in_bytes": 2 * GIB,
            f"memory/{folder}memory.stat": f"cache 5\ntotal_rss {GIB}",
            f"cpu,cpuacct/{folder}cpu.cfs_quota_us": 50000,
            f"cpu,cpuacct/{folder}cpu.cfs_period_us": 100000,
        },
    )


def version_2(group, folder):
    unlimited = {f"{group}/memory.max": "max", f"{group}/cpu.max": "max 100000"}
    limits = {"memory.max": 2 * GIB, "memory.stat": f"anon {GIB}\nfile 5", "cpu.max": "50000 100000"}
    return f"0::/{group}\n", V2, unlimited | {f"{folder}/{name}": value for name, value in limits.items()}


@pytest.mark.parametrize(
    ("membership", "mounts", "files"),
    [
        version_1("/docker/abc", ""),
        version_1("/", "docker/abc/"),
        version_2(".", "."),
        version_2("a.slice/b.service", "a.slice/b.service"),
        version_2("a.slice/b.service", "a.slice"),
    ],
    ids=["v1 in a container", "v1 on a host", "v2 in a container", "nested v2", "v2 under a limited parent"],
)
def test_the_limits_that_bind_the_process(tmp_path, monkeypatch, membership, mounts, files):
    contents = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in {**contents, "proc/self/cgroup": membership, "proc/self/mountinfo": mounts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(value))
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    assert (min(cgroups.memory_limits()), cgroups.cpu_limits()) == ((2 * GIB, GIB), [0.5])
    assert memory.available_memory() <= GIB
    assert cores.most_threads() == cores.usual_threads() == 1


def test_a_system_without_groups_has_no_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    assert (cgroups.memory_limits(), cgroups.cpu_limits()) == ([], [])
