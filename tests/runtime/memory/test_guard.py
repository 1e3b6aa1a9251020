"""The free memory on simulated machines: their system files are in a temporary folder."""

import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from dkgp.exceptions import TooLargeError
from dkgp.linalg import memory

GB, CPU = 10**9, torch.device("cpu")
NO_LIMIT_V1 = 9223372036854771712


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine with 50 GB available, and returns the free memory that dkgp finds on it."""

    def free(files=None, rlimits=None, platform="linux", used=None):
        if files and sys.platform == "win32":
            pytest.skip("the simulated cgroups have POSIX paths, some with a colon")
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        resource = SimpleNamespace(RLIMIT_AS="as", RLIMIT_DATA="data", RLIM_INFINITY=-1)
        resource.getrlimit = lambda name: ((rlimits or {}).get(name, -1), -1)
        with monkeypatch.context() as patch:
            patch.setattr(memory, "_ROOT", tmp_path)
            patch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GB, available=50 * GB))
            patch.setattr(psutil, "Process", lambda: SimpleNamespace(memory_info=lambda: SimpleNamespace(**used)))
            patch.setitem(sys.modules, "resource", None if platform == "win32" else resource)
            patch.setattr(sys, "platform", platform)
            return memory.free_memory(CPU)

    return free


def group_v2(folder, limit, used, cache=0, shared=0):
    stat = f"anon {used - cache - shared}\nfile {cache + shared}\nshmem {shared}\n"
    stat += f"inactive_file {cache // 4}\nactive_file {cache - cache // 4}"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": used, f"{folder}/memory.stat": stat}


def group_v1(folder, limit, used, cache=0, inherited=NO_LIMIT_V1):
    stat = f"inactive_file 0\nhierarchical_memory_limit {inherited}\ntotal_rss 1\ntotal_inactive_file {cache}"
    names = "memory.limit_in_bytes", "memory.usage_in_bytes", "memory.stat"
    return {f"{folder}/{name}": text for name, text in zip(names, (limit, used, stat), strict=True)}


@pytest.mark.parametrize("platform", ["win32", "darwin", "linux"])
def test_without_limits_or_proc_the_available_memory_is_free(machine, platform):
    assert machine(platform=platform) == 50 * GB


@pytest.mark.parametrize(("job", "step", "expected"), [(9, "max", 6), (9, 3 * GB, 2), (9, 8 * GB, 6), (90, "max", 50)])
def test_the_tightest_of_a_v2_cgroup_and_its_ancestors_counts(machine, job, step, expected):
    top = "sys/fs/cgroup/system.slice/slurmstepd.scope"
    files = {"proc/self/cgroup": "0::/system.slice/slurmstepd.scope/job_7/step_0/task_0"}
    files |= group_v2(f"{top}/job_7", job * GB, 3 * GB) | group_v2(f"{top}/job_7/step_0", step, GB)
    files |= group_v2(f"{top}/job_7/step_0/task_0", "max", GB) | group_v2(f"{top}/job_8", GB, GB)
    assert machine(files) == expected * GB


def test_page_cache_is_free_but_shared_memory_is_not(machine):
    files = {"proc/self/cgroup": "0::/app"} | group_v2("sys/fs/cgroup/app", 8 * GB, 8 * GB, cache=5 * GB, shared=GB)
    assert machine(files) == 5 * GB


def test_the_limit_at_which_systemd_throttles_counts(machine):
    files = {"proc/self/cgroup": "0::/a:b.service", "sys/fs/cgroup/a:b.service/memory.high": 3 * GB}
    assert machine(files | group_v2("sys/fs/cgroup/a:b.service", "max", GB)) == 2 * GB


def test_a_nested_v1_cgroup_on_a_machine_with_both_versions(machine):
    files = {"proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/slurm/uid_5/job_7\n1:name=systemd:/other\n0::/other"}
    files |= group_v1("sys/fs/cgroup/memory", NO_LIMIT_V1, 20 * GB) | group_v1("sys/fs/cgroup/memory/other", GB, 0)
    files |= group_v1("sys/fs/cgroup/memory/slurm/uid_5", 12 * GB, 11 * GB, cache=2 * GB)
    files |= group_v1("sys/fs/cgroup/memory/slurm/uid_5/job_7", 6 * GB, GB)
    assert machine(files) == 3 * GB


def test_a_container_that_mounts_its_own_part_of_the_hierarchy_elsewhere(machine):
    mounts = [
        "33 32 0:30 /docker/f00 /cg/cpu rw - cgroup cgroup rw,cpu",
        "36 32 0:33 /docker/f00 /cg/memory ro,nosuid master:15 - cgroup cgroup rw,memory",
    ]
    files = {"proc/self/cgroup": "4:memory:/docker/f00/worker", "proc/self/mountinfo": "\n".join(mounts)}
    files |= group_v1("cg/memory", 9 * GB, 2 * GB) | group_v1("cg/cpu", 1, 0)
    assert machine(files) == 7 * GB
    assert machine(group_v1("cg/memory/worker", 5 * GB, GB)) == 4 * GB
    assert machine(group_v1("cg/memory", NO_LIMIT_V1, 2 * GB, inherited=3 * GB)) == GB


@pytest.mark.parametrize("own", ["", "0::/", "0::/docker/f00", "garbage"])
def test_a_container_whose_own_cgroup_is_at_the_usual_place(machine, own):
    assert machine({"proc/self/cgroup": own} | group_v2("sys/fs/cgroup", 4 * GB, GB)) == 3 * GB


def test_odd_cgroup_files_give_no_error_and_no_negative_room(machine):
    assert machine({"sys/fs/cgroup/memory.max": "lots", "sys/fs/cgroup/memory.stat": "?"}) == 50 * GB
    assert machine({"sys/fs/cgroup/memory.max": 4 * GB, "sys/fs/cgroup/memory.stat": f"anon {GB}"}) == 3 * GB
    assert machine(group_v2("sys/fs/cgroup", GB, 2 * GB)) == 0


def test_resource_limits_count_less_what_is_in_use(machine):
    used = {"vms": 3 * GB, "data": GB}
    assert machine(rlimits={"as": 10 * GB}, used=used) == 7 * GB
    assert machine(rlimits={"as": 10 * GB, "data": 5 * GB}, used=used) == 4 * GB
    assert machine(rlimits={"as": 2 * GB}, used=used) == 0
    assert machine(rlimits={"as": 4 * GB, "data": GB}, used={"vms": 400 * GB}, platform="darwin") == 50 * GB


def test_this_machine_has_some_free_memory_and_no_more_than_it_has_in_all():
    assert 0 < memory.free_memory(CPU) <= psutil.virtual_memory().total


def test_a_refusal_gives_both_sizes_and_the_remedy(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 2.5 * GB)
    memory.require_memory(2.5 * GB, CPU, "This", "Do less.")
    with pytest.raises(TooLargeError, match=r"^This needs about 1,200.0 GB of memory, and 2.5 GB is free. Do less.$"):
        memory.require_memory(1200 * GB, CPU, "This", "Do less.")
    with pytest.raises(TooLargeError):
        memory.require_memory(10**400, CPU, "This", "Do less.")
