"""Runs a command as one process of a job that may span several hosts."""

import contextlib
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator

import jax

from moejax.cli.console import print_stderr
from moejax.cli.main import report_error
from moejax.errors import DistributedError, MoejaxError
from moejax.parallel import distributed
from moejax.parallel.devices import warn_if_accelerator_unused

# The options that may differ between the processes of a job.
_PER_PROCESS_OPTIONS = ("process_id", "coordinator", "distributed", "host_timeout")


@contextlib.contextmanager
def join_distributed_job(options: Namespace) -> Iterator[None]:
    """Joins any multi-process job, and checks that all processes have the same options.

    Inside the block only the main process prints. An error that is raised in only one process ends
    that process immediately.
    """
    initialize_distributed_runtime(options)
    warn_if_accelerator_unused()
    if jax.process_count() == 1:
        yield
        return
    try:
        with _silence_other_processes():
            _assert_same_options(options)
            yield
    except DistributedError:
        raise
    except BaseException as error:
        # The other processes are inside a collective, so a normal exit would deadlock with them.
        status = report_error(error, f"process {jax.process_index()}: ", jax.errors.JaxRuntimeError)
        if status is None:
            traceback.print_exc()
        sys.stderr.flush()
        os._exit(status or 1)


def initialize_distributed_runtime(options: Namespace) -> None:
    """Calls `jax.distributed.initialize`, if the options or the environment indicate a cluster."""
    cluster_arguments = (options.coordinator, options.processes, options.process_id)
    has_cluster_arguments = any(argument is not None for argument in cluster_arguments)
    if options.distributed is False and has_cluster_arguments:
        raise MoejaxError("--no-distributed excludes --coordinator, --processes and --process-id")
    if options.distributed is False or jax.distributed.is_initialized():
        return
    if not has_cluster_arguments and not options.distributed:
        variable = detect_cluster_variable()
        if variable is None:
            return
        print_stderr(
            f"{variable} indicates a multi-host job; --no-distributed runs this process alone"
        )
    # That service intercepts SIGTERM, to give a training loop time to save.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            *cluster_arguments,
            cluster_detection_method=None if None in cluster_arguments else "deactivate",
            initialization_timeout=options.host_timeout,
            heartbeat_timeout_seconds=options.host_timeout,
            shutdown_timeout_seconds=options.host_timeout,
        )
    except (ValueError, RuntimeError) as error:
        raise MoejaxError(
            f"cannot join the other processes: {str(error).rstrip('.')}; "
            "check --coordinator, --processes and --process-id"
        ) from error


def detect_cluster_variable() -> str | None:
    """Returns the name of an environment variable that indicates a multi-host job, or None."""
    is_single_tpu_host = "1,1,1" in (os.getenv("TPU_PROCESS_BOUNDS"), os.getenv("TPU_HOST_BOUNDS"))
    if os.getenv("JAX_COORDINATOR_ADDRESS"):
        return "JAX_COORDINATOR_ADDRESS"
    for variable in ("TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"):
        if "," in os.getenv(variable, "") and not is_single_tpu_host:
            return variable
    if _read_integer_variable("MEGASCALE_NUM_SLICES") > 1:
        return "MEGASCALE_NUM_SLICES"
    # Only srun sets this, not sbatch or salloc. `srun --pty` is an interactive shell.
    if _read_integer_variable("SLURM_STEP_NUM_NODES") > 1 and not os.getenv("SLURM_PTY_PORT"):
        return "SLURM_STEP_NUM_NODES"
    if _read_integer_variable("OMPI_COMM_WORLD_SIZE") > _read_integer_variable(
        "OMPI_COMM_WORLD_LOCAL_SIZE"
    ):
        return "OMPI_COMM_WORLD_SIZE"
    return None


def _read_integer_variable(variable: str) -> int:
    """Returns the integer in an environment variable, or 1 if it holds none."""
    text = os.getenv(variable, "")
    return int(text) if text.isdecimal() else 1


def _assert_same_options(options: Namespace) -> None:
    shared_options = {
        name: value for name, value in vars(options).items() if name not in _PER_PROCESS_OPTIONS
    }
    try:
        distributed.assert_equal_across_processes(**shared_options)
    except DistributedError as error:
        raise DistributedError(f"{error}; for separate jobs, add --no-distributed") from None


@contextlib.contextmanager
def _silence_other_processes() -> Iterator[None]:
    """Discards the output of every process but the main one.

    It also discards what native code writes to standard output, where Gloo logs every connection.
    """
    is_main = distributed.is_main_process()
    with (
        open(os.dup(1), "w", encoding="utf-8", errors="backslashreplace") as original_stdout,
        open(os.devnull, "w", encoding="utf-8") as null_file,
        contextlib.redirect_stdout(original_stdout if is_main else null_file),
        contextlib.redirect_stderr(sys.stderr if is_main else null_file),
    ):
        os.dup2(null_file.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(original_stdout.fileno(), 1)
