"""Writes a checkpoint of random weights, atomically."""

import shutil
from pathlib import Path

from tqdm import tqdm

from moejax.checkpoint.formats.base import ArraySpec
from moejax.checkpoint.formats.registry import FORMATS
from moejax.checkpoint.formats.tensorstore import PREFIX, TensorStoreWriter
from moejax.checkpoint.reader import CHECKPOINT_OWNERSHIP, CONFIG_FILE
from moejax.errors import MoejaxError
from moejax.files.atomic import write_directory_atomically
from moejax.files.io import encode_json
from moejax.files.paths import parse_local_path
from moejax.loading.abstract import build_unsharded_abstract_model
from moejax.loading.random_init import make_random_array
from moejax.models.config import Config
from moejax.parallel import distributed
from moejax.saving.verification import verify_checkpoint
from moejax.utils.memory import count_bytes
from moejax.utils.pytree import get_variables

_FORMAT_NAME = "tensorstore"


def write_random_checkpoint(directory: Path, config: Config, seed: int = 0) -> None:
    """Writes the weights of `random_model(config, seed=seed)` in the tensorstore format.

    Every process of a job calls this function. The main process writes first, and then any process
    that does not share its file system writes its own copy.
    """
    directory = parse_local_path(directory).resolve()
    with distributed.propagate_errors():
        distributed.assert_equal_across_processes(config=config, seed=seed)
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise MoejaxError(
                f"{directory} is not an empty directory, and a random checkpoint replaces nothing"
            )
    with distributed.propagate_errors():
        if distributed.is_main_process():
            _write_checkpoint(directory, config, seed)
    with distributed.propagate_errors():
        if not _contains_checkpoint(directory):
            _write_checkpoint(directory, config, seed)


def _contains_checkpoint(directory: Path) -> bool:
    return FORMATS[_FORMAT_NAME].detect_format(directory, None)


def _write_checkpoint(directory: Path, config: Config, seed: int) -> None:
    try:
        with write_directory_atomically(
            directory, CHECKPOINT_OWNERSHIP, overwrite=False
        ) as staging:
            _write_files(Path(str(staging)), config, seed)
    except MoejaxError:
        # The other processes race only with their own job, whose copies are identical.
        if distributed.is_main_process() or not _contains_checkpoint(directory):
            raise


def _write_files(directory: Path, config: Config, seed: int) -> None:
    model = build_unsharded_abstract_model(config)
    required_bytes = count_bytes(model) // 2  # the experts compress well
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise MoejaxError(
            f"the checkpoint needs {required_bytes / 1e9:.0f} GB, but its disk has only "
            f"{free_bytes / 1e9:.0f} GB free"
        )
    variables = get_variables(model)
    # Each array is one compressed chunk, as in the published checkpoints.
    specs = {
        f"{PREFIX}/{path}": ArraySpec(variable.shape, variable.dtype, chunk_shape=variable.shape)
        for path, variable in variables.items()
    }
    writer = TensorStoreWriter(directory, specs)
    for path, variable in tqdm(
        variables.items(), desc="writing", unit="array", delay=0.5, mininterval=0.5
    ):
        writer.write_chunk(f"{PREFIX}/{path}", (), make_random_array(path, variable.shape, seed))
    writer.finish()
    config_json = encode_json(config.to_dict())
    (directory / CONFIG_FILE).write_bytes(config_json)
    verify_checkpoint(directory, _FORMAT_NAME, specs, {CONFIG_FILE: config_json})
