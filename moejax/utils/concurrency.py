"""Thread pools for checkpoint I/O."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Self


def get_worker_count(maximum: int) -> int:
    """Returns a thread count for CPU-bound I/O: one more than the CPU count, up to `maximum`."""
    return min((os.process_cpu_count() or 1) + 1, maximum)


def map_items_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_workers: int
) -> list[Result]:
    """Returns `function(item)` for each of `items`, in order, computed in a thread pool."""
    with ThreadPoolExecutor(max_workers) as pool:
        return list(pool.map(function, items))


class ByteBudgetPool[Result]:
    """A thread pool that bounds the total memory of its in-flight tasks.

    Use it as a context manager, from one thread. Leaving the block waits for every task and raises
    the first task error. No task is ever queued, so none starts after an error has been raised.
    """

    def __init__(self, max_workers: int) -> None:
        self._max_workers = max_workers
        self._executor = ThreadPoolExecutor(max_workers)
        self._futures: list[Future[Result]] = []
        self._in_flight_costs: dict[Future[Result], int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        with self._executor:
            while exception_type is None and self._in_flight_costs:
                self._wait_for_any_task()

    @property
    def results(self) -> list[Result]:
        """The return value of each task, in submission order."""
        return [future.result() for future in self._futures]

    def submit(
        self, function: Callable[..., Result], *args: Any, cost_bytes: int, budget_bytes: int
    ) -> None:
        """Blocks until a worker is free and the budget allows, then starts `function(*args)`.

        Args:
            function: The task.
            *args: Its arguments.
            cost_bytes: The memory that the task allocates, and frees before it returns.
            budget_bytes: The maximum total cost of the in-flight tasks, including this one. A task
                that exceeds the budget on its own starts once no other task is in flight.

        Raises:
            Exception: The error of an earlier task that failed.
        """
        while self._in_flight_costs and (
            len(self._in_flight_costs) >= self._max_workers
            or sum(self._in_flight_costs.values()) + cost_bytes > budget_bytes
        ):
            self._wait_for_any_task()
        future = self._executor.submit(function, *args)
        self._futures.append(future)
        self._in_flight_costs[future] = cost_bytes

    def _wait_for_any_task(self) -> None:
        for future in wait(self._in_flight_costs, return_when=FIRST_COMPLETED).done:
            del self._in_flight_costs[future]
            future.result()
