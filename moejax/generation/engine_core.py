"""Joins the scheduler to the model runner, and shares their steps among concurrent calls."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from jaxtyping import Array

from moejax.errors import MoejaxError
from moejax.generation.batch import DraftBatch, InputBatch
from moejax.generation.cache_size import CacheSize, CacheSizer, plan_cache_growth
from moejax.generation.config import SchedulerConfig
from moejax.generation.model_runner import AsyncStepOutput, ModelRunner
from moejax.generation.outputs import OutputQueue, Piece, Statistics
from moejax.generation.programs import Feature, StepPrograms, get_required_features
from moejax.generation.scheduler import Scheduler
from moejax.generation.sequence import SequenceState
from moejax.generation.speculative import SpeculationPolicy
from moejax.generation.step import StaticModelSpec

# If memory limits the cache, it grows only by at least this factor, because growth compiles again.
_MIN_GROWTH_FACTOR = 1.25


class StepLock:
    """A lock whose waiters do not acquire it, because its holder does their work too."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._is_locked = False

    @contextlib.contextmanager
    def try_acquire_lock(self, *, wait: bool) -> Iterator[bool]:
        """Yields True with the lock held. Otherwise yields False, after its release if `wait`."""
        is_acquired = False
        try:
            with self._condition:
                is_acquired = not self._is_locked
                self._is_locked = True
                if wait and not is_acquired:
                    self._condition.wait()
            yield is_acquired
        finally:
            if is_acquired:
                with self._condition:
                    self._is_locked = False
                    self._condition.notify_all()


class _InFlightStep(NamedTuple):
    batch: InputBatch
    output: AsyncStepOutput


class EngineCore:
    """Runs the steps for one set of weights.

    It has no thread of its own. A thread that waits for a token runs the next step, unless another
    thread is already doing so.
    """

    def __init__(
        self,
        model_spec: StaticModelSpec,
        config: SchedulerConfig,
        speculation: SpeculationPolicy | None,
    ) -> None:
        self._model_spec = model_spec
        self._config = config
        self._speculation = speculation
        self._sizer = CacheSizer(model_spec, config)
        self._is_warm = False
        self._step_lock = StepLock()
        self._request_queue: collections.deque[tuple[list[Array], list[SequenceState]]] = (
            collections.deque()
        )
        self._in_flight_step: _InFlightStep | None = None
        self._step_start_time = 0.0
        self._reset_state()

    def submit_sequences(self, weights: list[Array], sequences: list[SequenceState]) -> None:
        """Queues `sequences` for the next step. It is safe to call from any thread."""
        self._request_queue.append((weights, sequences))

    def run_step(self) -> None:
        """Delivers the tokens of one step, or waits for the thread that is doing so."""
        with self._step_lock.try_acquire_lock(wait=True) as is_acquired:
            if not is_acquired:
                return
            try:
                self._drain_request_queue()
                # Step N+1 is dispatched before step N is fetched, so the device does not idle.
                if step := self._in_flight_step or self._dispatch_next_step(None):
                    self._in_flight_step = self._dispatch_next_step(step.batch)
                    self._process_outputs(step)
            except BaseException as error:
                # KeyboardInterrupt too: an interrupted step loses the cache, which it donated.
                self._scheduler.abort_all_requests(
                    f"a step that this call shared failed: {error!r}"
                )
                self._reset_state()
                raise

    def release_idle_weights(self) -> None:
        """Completes the in-flight step and releases the weights, if every call has finished."""
        with self._step_lock.try_acquire_lock(wait=False) as is_acquired:
            if not is_acquired:
                return
            self._drain_request_queue()
            self._scheduler.remove_finished_requests()
            if self._scheduler.is_idle:
                if step := self._in_flight_step:
                    self._in_flight_step = None
                    self._process_outputs(step)
                self.model_runner.set_weights(None)
                self._features = Feature(0)

    def warm_up(self, weights: list[Array], *, progress: bool) -> None:
        """Allocates the cache and compiles every program, unless a step is running."""
        with self._step_lock.try_acquire_lock(wait=False) as is_acquired:
            if not is_acquired or not self._scheduler.is_idle:
                raise MoejaxError("warm_up must be called while the engine has no running call")
            self._is_warm = True
            self._scheduler.token_buckets.enable_all_permanently()
            required_size = self._sizer.round_size(self._config.max_slots, 0)
            self._resize_cache(self._plan_cache_size(required_size, min_tokens=1))
            buckets = self._scheduler.token_buckets.enabled
            programs = self.model_runner.programs
            programs.compile_programs(weights, buckets, ~Feature(0), progress=progress)

    def _reset_state(self) -> None:
        self.model_runner = ModelRunner(self._model_spec)
        self._scheduler = Scheduler(self._config, self._model_spec.cache_groups, self._speculation)
        if self._is_warm:
            self._scheduler.token_buckets.enable_all_permanently()
        self._cache_size = CacheSize()
        self._has_new_sequences = False
        self._features = Feature(0)
        self._in_flight_step = None

    def _drain_request_queue(self) -> None:
        while self._request_queue:
            weights, sequences = self._request_queue[0]
            self.model_runner.set_weights(weights)
            self._scheduler.add_sequences(sequences)
            self._features |= get_required_features(sequences)
            self._has_new_sequences = True
            self._request_queue.popleft()  # last, so that an interrupt cannot lose the entry

    def _dispatch_next_step(self, in_flight_batch: InputBatch | None) -> _InFlightStep | None:
        """Schedules and dispatches a step, unless there is none or it needs the in-flight one."""
        runner = self.model_runner
        if self._has_new_sequences:
            cache_size = self._plan_cache_size_for_sequences()
            if in_flight_batch and cache_size != self._cache_size:
                return None
            self._resize_cache(cache_size)
            self._has_new_sequences = False
        if in_flight_batch is None:
            self._step_start_time = time.perf_counter()

        page_copies, batch = self._scheduler.schedule(in_flight_batch)
        if batch:
            runner.compile_programs(self._scheduler.token_buckets.enabled, self._features)
        runner.kv_cache_pool.copy_pages(page_copies)
        if isinstance(batch, DraftBatch):
            batch = self._scheduler.schedule_verification(batch, runner.run_draft_model(batch))
        return _InFlightStep(batch, runner.dispatch_step(batch)) if batch else None

    def _plan_cache_size_for_sequences(self) -> CacheSize:
        """Returns a size at which the unfinished sequences can finish, if memory allows it."""
        if self._config.cache_tokens and self._cache_size.num_tokens:
            return self._cache_size
        sequences = self._scheduler.list_unfinished_sequences()
        if not sequences:
            return self._cache_size
        max_length = max(sequence.max_num_tokens for sequence in sequences)
        return self._plan_cache_size(self._sizer.get_required_size(sequences), max_length)

    def _plan_cache_size(self, required: CacheSize, min_tokens: int) -> CacheSize:
        """Returns the next size of the cache, which exceeds its memory share for `min_tokens`."""
        current = self._cache_size
        size = plan_cache_growth(current, required)
        if size == current:
            return size
        if self._config.cache_tokens:
            self._sizer.check_memory(size)
            return size
        size = self._sizer.limit_to_memory(size, current, min_tokens=min_tokens)
        if size.num_tokens < current.num_tokens:  # there is no memory for more slots either
            return current
        is_needed = current.num_tokens < min(min_tokens, size.num_tokens)
        if is_needed or size.num_tokens >= _MIN_GROWTH_FACTOR * current.num_tokens:
            return size
        return size._replace(num_tokens=current.num_tokens)

    def _resize_cache(self, size: CacheSize) -> None:
        if size == self._cache_size:
            return
        self.model_runner.resize_cache(StepPrograms(self._model_spec, self._config, size))
        for manager in self._scheduler.cache_managers:
            manager.grow_pools(size.num_slots, self._sizer.count_pages(size))
        self._cache_size = size

    def _process_outputs(self, step: _InFlightStep) -> None:
        output = self.model_runner.fetch_outputs(step.batch, step.output)
        end_time = time.perf_counter()
        elapsed_seconds = end_time - self._step_start_time
        self._step_start_time = end_time
        self._scheduler.update_from_output(step.batch, output, elapsed_seconds)


class RequestGroup:
    """The sequences of one call, which share the engine's steps with those of every other call.

    Iterate over it to get its pieces. To drive it yourself instead, call `start`, call `run_step`
    until `is_finished`, and always call `close`.

    Attributes:
        prompt_token_ids: The token ids of each prompt.
    """

    def __init__(
        self,
        core: EngineCore,
        weights: list[Array],
        prompt_token_ids: list[list[int]],
        sequences: list[SequenceState],
        output_queue: OutputQueue,
    ) -> None:
        self.prompt_token_ids = prompt_token_ids
        self._core = core
        self._output_queue = output_queue
        # Cleared by `start`, so that a finished group does not keep the weights alive.
        self._submission: tuple[list[Array], list[SequenceState]] | None = (weights, sequences)

    @property
    def is_finished(self) -> bool:
        """Whether no more pieces will be added. Check it before `drain_pieces`, not after."""
        return self._output_queue.is_finished

    @property
    def is_aborted(self) -> bool:
        """Whether the call failed, or was cancelled before its last piece."""
        queue = self._output_queue
        return queue.error is not None or (queue.is_cancelled and queue.num_unfinished > 0)

    @property
    def error(self) -> MoejaxError | None:
        return self._output_queue.error

    @property
    def num_pending_pieces(self) -> int:
        return len(self._output_queue.pieces)

    @property
    def statistics(self) -> Statistics:
        return self._output_queue.statistics

    def start(self, *, is_streamed: bool = True) -> None:
        """Submits the sequences to the scheduler. It may be called once.

        Args:
            is_streamed: Whether pieces will be drained as they arrive. If so, a call whose pieces
                accumulate gives way to other calls.
        """
        if self._submission is None:
            raise RuntimeError("this request group has already been started")
        weights, sequences = self._submission
        self._submission = None
        self._output_queue.is_streamed = is_streamed
        self._core.submit_sequences(weights, sequences)

    def run_step(self) -> None:
        """Runs one step of the engine, which may add no piece to this call."""
        self._core.run_step()

    def drain_pieces(self) -> list[Piece]:
        """Removes and returns the pending pieces, while another thread may be adding more."""
        pieces = self._output_queue.pieces
        return [pieces.popleft() for _ in range(len(pieces))]

    def cancel(self) -> None:
        """Stops the call. It is safe to call from any thread, and from a signal handler."""
        self._output_queue.cancel()

    def fail(self, error: MoejaxError) -> None:
        """Ends the call with `error`, unless it has finished. It is safe from any thread."""
        self._output_queue.fail(error)

    def close(self) -> None:
        """Cancels the call, and lets the engine release the weights if no other call remains."""
        self.cancel()
        self._core.release_idle_weights()

    def __iter__(self) -> Iterator[Piece]:
        pieces = self._output_queue.pieces
        try:
            self.start()
            while not self.is_finished or pieces:
                if pieces:
                    yield pieces.popleft()
                else:
                    self.run_step()
            if self.error:
                raise self.error
        finally:
            self.close()
