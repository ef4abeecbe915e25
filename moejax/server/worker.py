"""The thread that runs the engine's steps, while the event loop handles the connections."""

import asyncio
import contextlib
import dataclasses
import logging
import queue
import threading
import weakref
from collections.abc import AsyncIterator, Iterator

from moejax.errors import InvalidSchemaError, MoejaxError
from moejax.generation.engine_core import RequestGroup
from moejax.generation.outputs import Piece
from moejax.server.errors import APIError
from moejax.server.response_size import ResponseSize
from moejax.utils.formatting import format_bytes


class _ResponseMemoryError(MoejaxError):
    """The unsent tokens of all responses exceed the limit, and this response has the most."""


_STATUS_BY_ERROR_TYPE: dict[type, int] = {InvalidSchemaError: 400, _ResponseMemoryError: 429}


@dataclasses.dataclass(eq=False)
class _Job:
    """One HTTP request, as the worker thread and the event loop share it."""

    group: RequestGroup
    is_streamed: bool
    bytes_per_token: int
    # Set when the group has finished or, if the response is streamed, has new pieces.
    output_event: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)

    @property
    def unsent_bytes(self) -> int:
        return 0 if self.group.is_aborted else self.group.num_pending_pieces * self.bytes_per_token


class Worker:
    """Runs all requests on one thread, and limits their number and the memory of their responses.

    Its public methods must be called on the event loop.

    Attributes:
        pending_count: The number of completions that are running or waiting.
    """

    def __init__(self, max_completions: int, max_response_bytes: int) -> None:
        self.pending_count = 0
        self._max_completions = max_completions
        self._reserved_bytes = 0
        self._max_response_bytes = max_response_bytes
        self._is_stopping = False
        self._job_queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()  # None means exit
        self._live_jobs: weakref.WeakSet[_Job] = weakref.WeakSet()

    @contextlib.asynccontextmanager
    async def run_thread(self, _app: object) -> AsyncIterator[None]:
        """Runs the worker thread for the lifespan of the application."""
        loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._run_jobs, args=[loop], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._job_queue.put(None)
            await asyncio.to_thread(thread.join)

    @contextlib.contextmanager
    def reserve_capacity(self, completion_count: int) -> Iterator[None]:
        """Reserves queue capacity for `completion_count` completions, or rejects the request."""
        if completion_count > self._max_completions:
            message = (
                f"the request has {completion_count} completions, which exceeds this server's "
                f"capacity of {self._max_completions}: lower n or the number of prompts"
            )
            raise APIError(400, message, "n")
        if self.pending_count + completion_count > self._max_completions:
            message = f"the queue is full, with {self.pending_count} completions running or waiting"
            raise APIError(429, message, code="queue_full")
        self.pending_count += completion_count
        try:
            yield
        finally:
            self.pending_count -= completion_count

    @contextlib.contextmanager
    def reserve_memory(self, response_size: ResponseSize) -> Iterator[None]:
        """Reserves the bytes that a response needs for its prompts, or rejects the request."""
        if response_size.max_bytes > self._max_response_bytes:
            message = (
                f"the response may take {format_bytes(response_size.max_bytes)} of memory, which "
                f"exceeds {self._describe_memory_limit()}: lower n, max_tokens, the number of "
                "logprobs or the number of prompts, or turn echo off"
            )
            raise APIError(400, message, code="response_too_large")
        if self._get_used_bytes() + response_size.prompt_bytes > self._max_response_bytes:
            message = (
                f"the queue is full: with this response it exceeds {self._describe_memory_limit()}"
            )
            raise APIError(429, message, code="queue_full")
        self._reserved_bytes += response_size.prompt_bytes
        try:
            yield
        finally:
            self._reserved_bytes -= response_size.prompt_bytes

    async def generate_pieces(
        self, group: RequestGroup, *, is_streamed: bool, bytes_per_token: int
    ) -> AsyncIterator[tuple[list[Piece], bool]]:
        """Runs `group`, and yields each list of new pieces with whether it is the last."""
        job = _Job(group, is_streamed, bytes_per_token)
        self._live_jobs.add(job)
        self._job_queue.put(job)
        if self._is_stopping:
            self.abort_all_requests()
        is_last = False
        while not is_last:
            await job.output_event.wait()
            job.output_event.clear()
            is_last = group.is_finished  # read first, so that no piece can follow the last drain
            pieces = group.drain_pieces()
            if is_last and group.error:
                status = _STATUS_BY_ERROR_TYPE.get(type(group.error), 500)
                raise APIError(status, str(group.error))
            yield pieces, is_last

    def abort_all_requests(self) -> None:
        """Fails all current and future requests, so that no truncated response looks complete."""
        self._is_stopping = True
        for job in self._live_jobs:
            if not job.group.is_finished:
                job.group.fail(MoejaxError("the server was stopped"))
                job.output_event.set()

    def _describe_memory_limit(self) -> str:
        return f"the limit of {format_bytes(self._max_response_bytes)} (--max-response-memory)"

    def _get_used_bytes(self) -> int:
        return self._reserved_bytes + sum(job.unsent_bytes for job in self._live_jobs)

    def _enforce_memory_limit(self, jobs: list[_Job]) -> None:
        """Fails the job with the most unsent tokens if all responses together exceed the limit."""
        if self._get_used_bytes() <= self._max_response_bytes:
            return
        error = _ResponseMemoryError(
            f"the responses in progress exceed {self._describe_memory_limit()}, and this one is "
            "the largest: set max_tokens, or stream it and read it as it arrives"
        )
        max(jobs, key=lambda job: job.unsent_bytes).group.fail(error)

    def _run_jobs(self, loop: asyncio.AbstractEventLoop) -> None:
        jobs: list[_Job] = []
        while self._start_queued_jobs(jobs):
            try:
                jobs[0].group.run_step()  # one step advances the sequences of all groups
                self._enforce_memory_limit(jobs)
                finished_jobs = _notify_jobs(jobs, loop)
                jobs = [job for job in jobs if job not in finished_jobs]
                while finished_jobs:  # popping leaves no reference to a job while the thread idles
                    finished_jobs.pop().group.close()
            except Exception:  # the engine has failed the affected groups and reset its state
                logging.getLogger(__name__).exception("an engine step failed")

    def _start_queued_jobs(self, jobs: list[_Job]) -> bool:
        """Moves queued jobs to `jobs`, blocking while it is empty. Returns False on shutdown."""
        while not jobs or not self._job_queue.empty():
            job = self._job_queue.get()
            if job is None:
                return False
            job.group.start(is_streamed=job.is_streamed)
            jobs.append(job)
        return True


def _notify_jobs(jobs: list[_Job], loop: asyncio.AbstractEventLoop) -> list[_Job]:
    """Sets the events of the jobs that have output, in one callback. Returns the finished jobs."""
    finished_jobs = [job for job in jobs if job.group.is_finished]
    streaming_jobs = [job for job in jobs if job.is_streamed and job.group.num_pending_pieces]
    events = [job.output_event for job in finished_jobs + streaming_jobs]
    if events:
        loop.call_soon_threadsafe(_set_job_events, events)
    return finished_jobs


def _set_job_events(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
