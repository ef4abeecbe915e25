"""Uses the Python API as one process of a two-process job, and prints the results as JSON."""

import dataclasses
import datetime
import json
import shutil
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from safetensors.numpy import load_file, save_file

import moejax
from moejax.checkpoint.formats.tensorstore import TensorStoreWriter
from moejax.files import hub
from moejax.text import conversation
from moejax.tools.random_checkpoint import write_random_checkpoint

source, shared_directory, *flags = sys.argv[1:]
address = flags[flags.index("--coordinator") + 1]
rank = int(flags[flags.index("--process-id") + 1])
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
report = {}


def get_error_message(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except moejax.MoejaxError as error:
        return str(error)


engine = moejax.Engine.load(source, dtype="float32")
report["mesh"] = dict(engine.model.mesh.shape)
# The two processes call the model from different call stacks.
logits = engine.model([[5, 6, 7]]) if rank else next(engine.model(ids) for ids in [[[5, 6, 7]]])
report["logits"] = process_allgather(logits, tiled=True).tolist()
report["sampled_tokens"] = [
    engine.generate([[5, 6, 7]], max_tokens=12, temperature=5, ignore_eos=True)[0].tokens
    for _ in range(2)
]

# The date changes between the two processes' readings of the clock.
clock = types.SimpleNamespace(now=lambda: datetime.date(2029 + rank, 1 + rank, 1 + rank))
conversation.datetime = types.SimpleNamespace(datetime=clock)
report["chat"] = dataclasses.asdict(engine.chat([{"role": "user", "content": "Hi"}], max_tokens=4))

# Samples on one data-parallel rank share their prompt, and drafts are verified under a schema.
dp_engine = moejax.Engine.load(source, dtype="float32", mesh="data=2,expert=2", draft="lookup")
completions = dp_engine.generate(
    "ab" * 20, json_schema={"const": "ab" * 9}, n=3, logprobs=0, max_tokens=14
)
report["constrained_tokens"] = [completion.tokens for completion in completions]
report["reused_token_count"] = dp_engine.statistics.reused
report["accepted_token_count"] = dp_engine.statistics.accepted

errors = report["errors"] = {
    "prompts": get_error_message(engine.generate, [[5, 6 + rank]]),
    "max_tokens": get_error_message(engine.generate, [[5, 6]], max_tokens=1 + rank),
    "token": get_error_message(engine.generate, [[5, 9999 * rank]]),
    "tokens": get_error_message(engine.model, [[5, 6, 7 + rank]]),
    "source": get_error_message(moejax.load, "/nowhere" if rank else source),
    "dtype": get_error_message(moejax.load, source, dtype=["bfloat16", "float32"][rank]),
    "mesh": get_error_message(moejax.load, source, mesh="expert=2"),
    "seed": get_error_message(moejax.random_model, engine.model.config, seed=rank),
}

# Each host has its own copy of the checkpoint, and one router differs.
local_copy = Path(shutil.copytree(source, "local-copy"))
tensors = load_file(local_copy / "model.safetensors")
tensors["model.layers.1.mlp.router.weight"][0, 0] = rank
save_file(tensors, local_copy / "model.safetensors")
errors["weights"] = get_error_message(moejax.load, local_copy)

with mock.patch.dict(hub._RESOLVED, {"some/one": hub.HubPath("some/one", "ab"[rank] * 40, [""])}):
    errors["revision"] = get_error_message(moejax.load, "some/one")

with warnings.catch_warnings(action="ignore"):
    report["packing_error"] = moejax.load(source, quantize="mxfp4").packing_error

if rank == 1:  # a process-local mesh runs no collective with the other process
    local_mesh = jax.sharding.Mesh(np.array(jax.local_devices()), "expert")
    report["local_mesh_size"] = moejax.load(source, mesh=local_mesh).mesh.size

for format in ("tensorstore", "safetensors"):
    model = moejax.load(source, mesh="expert=2,tensor=2", quantize="attention=W5/g16")
    moejax.save(model, Path(shared_directory, format), format=format)
errors["save"] = get_error_message(moejax.save, model, Path(shared_directory, format))

with mock.patch.object(
    TensorStoreWriter, "__init__", autospec=True, side_effect=TensorStoreWriter.__init__
) as create_writer:
    for directory in (Path(shared_directory, "shared"), Path("local")):
        write_random_checkpoint(directory, moejax.GptOssConfig.tiny(num_hidden_layers=1))
report["staging_names"] = [call.args[1].parent.name for call in create_writer.call_args_list]

print(json.dumps(report))
