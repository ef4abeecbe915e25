"""Warns about an accelerator that is present but unused by JAX. It reads only local files."""

import functools
import importlib.metadata
import importlib.util
import logging
import os
import warnings
from pathlib import Path

import jax

from moejax.errors import EXTRAS

_DEVICE_DIRECTORY = Path("/dev")
_PCI_DIRECTORY = Path("/sys/bus/pci/devices")
_GOOGLE_VENDOR_ID = 0x1AE0  # also the vendor of every Google VM's network card and disks
_TPU_DEVICE_IDS = {0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83}
_PLATFORM_DESCRIPTIONS = {"tpu": "a TPU", "cuda": "an NVIDIA GPU"}
_JAX_WARNING_FRAGMENTS = ("may be present on this machine", "CUDA backend failed to initialize")


@functools.cache  # warn once per process
def warn_if_accelerator_unused() -> None:
    """Initializes JAX's backends, and warns if the machine has an accelerator that they lack.

    Call it before anything else initializes them, so that it replaces JAX's less specific warning.
    """
    platform = _detect_accelerator_platform()
    if platform is None or jax.config.values["jax_platforms"]:
        return
    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(_should_log_record)
    try:
        jax.devices()
    finally:
        logger.removeFilter(_should_log_record)
    if platform == "cuda" and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    try:
        jax.devices(platform)
    except RuntimeError as error:
        if _has_plugin(platform):
            first_line = str(error).partition("\n")[0]
            cause = f"its JAX plugin is installed but failed to initialize ({first_line})"
        else:
            cause = f"its JAX plugin is missing: run pip install {EXTRAS[platform]}"
        warnings.warn(
            f"this machine has {_PLATFORM_DESCRIPTIONS[platform]} that is not being used, because "
            f"{cause}. Set JAX_PLATFORMS=cpu to select the CPU",
            stacklevel=3,
        )


def _detect_accelerator_platform() -> str | None:
    for device_file in _PCI_DIRECTORY.glob("*/device"):
        vendor_id = int(device_file.with_name("vendor").read_text(), 16)
        if vendor_id == _GOOGLE_VENDOR_ID and int(device_file.read_text(), 16) in _TPU_DEVICE_IDS:
            return "tpu"
    return "cuda" if any(_DEVICE_DIRECTORY.glob("nvidia[0-9]*")) else None


def _has_plugin(platform: str) -> bool:
    if platform == "tpu":
        return importlib.util.find_spec("libtpu") is not None
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any("cuda" in plugin.name for plugin in plugins)


def _should_log_record(record: logging.LogRecord) -> bool:
    return not any(fragment in record.getMessage() for fragment in _JAX_WARNING_FRAGMENTS)
