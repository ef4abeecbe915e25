"""Distributes a kernel's tasks over the threads of XLA's thread pool.

A *job* is the heap-allocated state of one kernel call: a header at negative indices, followed by a
payload that the kernel defines. The calling thread also runs tasks, and never waits for a worker to
start, so a busy pool cannot cause a deadlock.
"""

import numba
import numpy as np
from llvmlite import ir

from moejax.ops.cpu import ffi
from moejax.ops.cpu.intrinsics import (
    I64,
    allocate_memory,
    call_function_pointer,
    compare_exchange,
    declare_llvm_intrinsic,
    fetch_add,
    free_memory,
    jitable,
    load_i64,
    store_i64,
    yield_processor,
)

MAX_THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]

# The process-wide state is linked by name, because code with an embedded address cannot be cached.
SHARED_STATE_SYMBOL = "moejax_shared_state"
# Indices of the shared state's int64 fields.
WORKER_FUNCTION = 0
_THREAD_LIMIT = 1
_FIRST_MAILBOX = 8
_MAILBOX_STRIDE = 8  # one cache line
# A mailbox holds one of these states, or the address of a job that was posted to it.
_MAILBOX_EMPTY = 0
_MAILBOX_WAITING = 1

# Indices of the int64 fields of a job's header.
_HEADER_LENGTH = 5
_NEXT_TASK, _FINISHED_COUNT, _REFCOUNT, _TASK_COUNT, _FRAME = range(-_HEADER_LENGTH, 0)
# A worker receives a *handle*: the job's address, with this bit set for the calling thread.
_CALLER_FLAG = 1

# Maximum sched_yield calls while a worker polls its mailbox for the next job.
_MAX_SPIN_COUNT = 1000
# Of those, the maximum after all tasks of the current job have finished.
_IDLE_SPIN_COUNT = 40


def create_shared_state() -> np.ndarray:
    state = np.zeros(_FIRST_MAILBOX + _MAILBOX_STRIDE * MAX_THREADS, np.int64)
    state[_THREAD_LIMIT] = MAX_THREADS
    return state


@declare_llvm_intrinsic
def _get_shared_state(builder: ir.IRBuilder) -> ir.Value:
    variable = builder.module.globals.get(SHARED_STATE_SYMBOL)
    if variable is None:
        variable = ir.GlobalVariable(builder.module, I64, SHARED_STATE_SYMBOL)
    return builder.ptrtoint(variable, I64)


@jitable
def count_available_threads(frame: int) -> int:
    return min(ffi.get_thread_count(frame), load_i64(_get_shared_state(), _THREAD_LIMIT))


@jitable
def create_job(payload_length: int) -> int:
    """Allocates a job with `payload_length` int64 fields, and returns the payload's address."""
    return allocate_memory(8 * (payload_length + _HEADER_LENGTH)) + 8 * _HEADER_LENGTH


@jitable
def run_job(frame: int, job: int, task_count: int, thread_count: int) -> None:
    """Runs the tasks of `job` on up to `thread_count` threads, and returns when all have finished.

    The last thread to release the job frees it.
    """
    state = _get_shared_state()
    worker_count = max(min(thread_count, task_count) - 1, 0)
    # The calling thread holds two references: one as a worker, and one while it waits.
    header = (0, 0, worker_count + 2, task_count, frame)
    for index, value in enumerate(header):
        store_i64(job, index - _HEADER_LENGTH, value)
    for mailbox in range(load_i64(state, _THREAD_LIMIT)):
        mailbox_index = _FIRST_MAILBOX + _MAILBOX_STRIDE * mailbox
        if worker_count and compare_exchange(state, mailbox_index, _MAILBOX_WAITING, job):
            worker_count -= 1
    for _ in range(worker_count):
        if not ffi.schedule_task(frame, load_i64(state, WORKER_FUNCTION), job):
            _release_job(job)
    call_function_pointer(load_i64(state, WORKER_FUNCTION), job | _CALLER_FLAG)
    while fetch_add(job, _FINISHED_COUNT, 0) < task_count:
        yield_processor()
    _release_job(job)


@jitable
def get_job(job_handle: int) -> int:
    return job_handle & ~_CALLER_FLAG


@jitable
def get_frame(job_handle: int) -> int:
    return load_i64(get_job(job_handle), _FRAME)


@jitable
def claim_task(job_handle: int) -> int:
    """Returns the index of the next unclaimed task, or -1 if there is none."""
    task_index = fetch_add(get_job(job_handle), _NEXT_TASK, 1)
    return task_index if task_index < load_i64(get_job(job_handle), _TASK_COUNT) else -1


@jitable
def finish_and_claim_task(job_handle: int) -> int:
    """Marks one task as finished, and returns the result of `claim_task`."""
    fetch_add(get_job(job_handle), _FINISHED_COUNT, 1)
    return claim_task(job_handle)


@jitable
def wait_for_next_job(job_handle: int) -> int:
    """Releases the current job, and returns the next one, or 0 if none is posted in time.

    Pool threads spin briefly, because a decode step makes hundreds of calls and waking a thread
    takes longer than many of them. A long spin would delay XLA's own parallel loops, which need
    these threads. The calling thread does not spin.
    """
    state = _get_shared_state()
    next_job = 0
    mailbox_count = 0 if job_handle & _CALLER_FLAG else load_i64(state, _THREAD_LIMIT) - 1
    for mailbox in range(mailbox_count):
        mailbox_index = _FIRST_MAILBOX + _MAILBOX_STRIDE * mailbox
        if compare_exchange(state, mailbox_index, _MAILBOX_EMPTY, _MAILBOX_WAITING):
            _poll_mailbox(job_handle, mailbox_index)
            if not compare_exchange(state, mailbox_index, _MAILBOX_WAITING, _MAILBOX_EMPTY):
                next_job = load_i64(state, mailbox_index)
                compare_exchange(state, mailbox_index, next_job, _MAILBOX_EMPTY)
            break
    _release_job(get_job(job_handle))
    return next_job


@jitable
def _poll_mailbox(job: int, mailbox_index: int) -> None:
    """Spins until a job is posted to the mailbox or a spin limit is reached."""
    idle_spin_count = 0
    for _ in range(_MAX_SPIN_COUNT):
        if fetch_add(job, _FINISHED_COUNT, 0) == load_i64(job, _TASK_COUNT):
            idle_spin_count += 1
        if (
            idle_spin_count > _IDLE_SPIN_COUNT
            or fetch_add(_get_shared_state(), mailbox_index, 0) != _MAILBOX_WAITING
        ):
            return
        yield_processor()


@jitable
def _release_job(job: int) -> None:
    if fetch_add(job, _REFCOUNT, -1) == 1:
        free_memory(job - 8 * _HEADER_LENGTH)
