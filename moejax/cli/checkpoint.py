"""Maps the command-line options onto a checkpoint, which a command opens once and passes on."""

from argparse import Namespace

from moejax.cli.arguments import select_options
from moejax.loading.load import LoadOptions
from moejax.loading.model_checkpoint import ModelCheckpoint


def open_checkpoint(options: Namespace) -> ModelCheckpoint:
    return ModelCheckpoint(options.source, options.config, options.quantize)


def get_load_options(options: Namespace) -> LoadOptions:
    return LoadOptions(**select_options(options, "mesh", "dtype", "kernels", "adapter"))
