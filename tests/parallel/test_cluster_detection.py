"""Which environments make a command initialize `jax.distributed`."""

import types

import jax
import pytest

from moejax.cli.launch import initialize_distributed_runtime


@pytest.mark.parametrize(
    ("environment", "is_multi_host"),
    [
        ("", False),
        ("TPU_WORKER_HOSTNAMES=localhost", False),
        ("TPU_WORKER_HOSTNAMES=a,b", True),
        ("TPU_WORKER_HOSTNAMES=a,b TPU_PROCESS_BOUNDS=1,1,1", False),
        ("SLURM_JOB_NUM_NODES=2", False),
        ("SLURM_STEP_NUM_NODES=2", True),
        ("SLURM_STEP_NUM_NODES=2 SLURM_PTY_PORT=1", False),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=4", False),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2", True),
        ("JAX_COORDINATOR_ADDRESS=127.0.0.1:1", True),
    ],
)
def test_initialize_distributed_requires_multi_host_environment(
    monkeypatch, capsys, environment, is_multi_host
):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **_: calls.append(args))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    for assignment in environment.split():
        monkeypatch.setenv(*assignment.split("="))
    options = {"coordinator": None, "processes": None, "process_id": None, "host_timeout": 1}
    initialize_distributed_runtime(types.SimpleNamespace(distributed=False, **options))
    assert not calls
    initialize_distributed_runtime(types.SimpleNamespace(distributed=None, **options))
    assert bool(calls) == is_multi_host
    assert ("--no-distributed" in capsys.readouterr().err) == is_multi_host
