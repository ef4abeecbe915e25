"""The byte-budgeted thread pool."""

import threading
import time

import pytest

from moejax.utils.concurrency import ByteBudgetPool


@pytest.mark.parametrize(
    "max_workers, budget_bytes, expected_concurrency", [(8, 30, 3), (2, 100, 2), (8, 5, 1)]
)
def test_pool_limits_concurrency_by_budget_and_workers(
    max_workers, budget_bytes, expected_concurrency
):
    barrier = threading.Barrier(expected_concurrency, timeout=10)
    permits = threading.Semaphore(expected_concurrency)

    def run_task(task_index):
        assert permits.acquire(blocking=False)
        barrier.wait()
        time.sleep(0.01)
        permits.release()
        return task_index

    with ByteBudgetPool(max_workers) as pool:
        for task_index in range(6):
            pool.submit(run_task, task_index, cost_bytes=10, budget_bytes=budget_bytes)
    assert pool.results == list(range(6))


@pytest.mark.parametrize("later_task_count", [0, 3])
def test_pool_raises_task_error_and_starts_no_later_task(later_task_count):
    started_indices = []
    with pytest.raises(ValueError, match="invalid literal"), ByteBudgetPool(1) as pool:
        pool.submit(int, "text", cost_bytes=1, budget_bytes=1)
        for task_index in range(later_task_count):
            pool.submit(started_indices.append, task_index, cost_bytes=1, budget_bytes=1)
    assert not started_indices
