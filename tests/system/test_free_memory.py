import pytest

from dualplane.system import free_memory

VERSION_1 = {
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.usage_in_bytes": "900",
    "memory/job/memory.stat": "active_file 0\ntotal_shmem 500\ntotal_active_file 20\ntotal_inactive_file 3\n",
}
VERSION_2 = {
    "job/step/memory.max": "max",
    "job/memory.max": "1000",
    "job/memory.current": "900",
    "job/memory.stat": "file 523\nshmem 500\nactive_file 20\ninactive_file 3\n",
}


@pytest.mark.parametrize(("line", "files"), [("4:memory:/job/step", VERSION_1), ("0::/job/step", VERSION_2)])
def test_the_limit_of_an_outer_cgroup_counts_and_its_page_cache_does_not(tmp_path, monkeypatch, line, files):
    monkeypatch.setattr(free_memory, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(free_memory, "CGROUPS", tmp_path)
    assert free_memory.available_bytes() > 1 << 20
    for name, text in (files | {"cgroup": f"1:cpu:/other\n{line}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory.available_bytes() == 123
