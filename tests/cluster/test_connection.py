import pytest
from hypothesis import given
from hypothesis import strategies as st

from faultline.cluster.connection import WorkerPoolSpec
from faultline.models.runtime import Runtime


@pytest.mark.parametrize(
    ("gpus_per_worker", "expected_count"), [(0.3, 12), (0.1, 40), (0.6, 4), (3, 1), (0, 64)]
)
def test_workers_are_counted_for_each_gpu(gpus_per_worker, expected_count):
    pool = WorkerPoolSpec(1, 1, gpus_per_worker)
    assert pool.count_workers({"CPU": 64, "GPU": 4}) == expected_count


@given(st.integers(0, 16), st.integers(0, 4), st.integers(1, 4), st.integers(1, 100))
def test_worker_count_equals_that_of_placing_workers_one_by_one(
    node_cpus, node_gpus, cpus, gpu_percent
):
    free_cpus, placed_count = node_cpus, 0
    for free_percent in [100] * node_gpus:
        while free_percent >= gpu_percent and free_cpus >= cpus:
            free_percent, free_cpus = free_percent - gpu_percent, free_cpus - cpus
            placed_count += 1
    pool = WorkerPoolSpec(1, cpus, gpu_percent / 100)
    assert pool.count_workers({"CPU": node_cpus, "GPU": node_gpus}) == placed_count


def test_a_worker_that_requests_no_gpu_gets_a_cpu_engine():
    assert WorkerPoolSpec(1, 2, 0).configure_runtime(Runtime()) == Runtime("openvino", 2)
    assert WorkerPoolSpec(1, 2, 0).configure_runtime(Runtime("torch")) == Runtime("torch", 2)
    assert WorkerPoolSpec(1, 2, 0.5).configure_runtime(Runtime()) == Runtime("auto", 2)
