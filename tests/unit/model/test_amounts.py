"""Amounts in words must never make too little read as enough."""

from scheduler_worker.model.amounts import all_needed, exact_size, size_rounded_down


def test_a_need_is_not_rounded():
    sizes = map(exact_size, (512, 1500, 1536, 2048 * 1024))
    assert list(sizes) == ["512 MiB", "1500 MiB", "1.5 GiB", "2,048 GiB"]


def test_what_is_free_is_rounded_down():
    sizes = map(size_rounded_down, (48640, 8191.6, 1023.9, -512))
    assert list(sizes) == ["47.5 GiB", "7.9 GiB", "1023 MiB", "0 MiB"]


def test_a_whole_demand_is_in_the_usual_order():
    demand = {"VGPU": 1, "DISK_GB": 0, "MEMORY_MB": 8192, "VCPU": 1}
    assert all_needed(demand) == "1 vCPU, 8 GiB of RAM, 1 VGPU"
