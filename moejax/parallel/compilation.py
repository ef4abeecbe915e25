"""Compiler options and the persistent compilation cache."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax._src import compilation_cache as cache_internals
from jax.experimental.compilation_cache import compilation_cache

from moejax.parallel.sharding import MeshLayout

_MAX_CACHE_BYTES = 4 * 10**9
_read_cache_entry = cache_internals.get_executable_and_time


def enable_compilation_cache() -> None:
    """Enables JAX's compilation cache, in moejax's directory unless the user has set another."""
    # JAX writes entries in place and never replaces one, and has no public hook for a failed read.
    cache_internals.get_executable_and_time = _read_or_evict_cache_entry
    jax_config = jax.config.values
    if jax_config["jax_compilation_cache_dir"] is None:
        compilation_cache.set_cache_dir(str(platformdirs.user_cache_path("moejax") / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        if jax_config["jax_compilation_cache_max_size"] < 0:
            jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        compilation_cache.reset_cache()  # JAX memoizes that the cache was disabled


def _read_or_evict_cache_entry(cache_key: str, *args: Any, **kwargs: Any) -> Any:
    """Deletes an unreadable entry, such as a truncated one, so that JAX writes it again."""
    try:
        return _read_cache_entry(cache_key, *args, **kwargs)
    except Exception:
        directory = jax.config.values["jax_compilation_cache_dir"]
        with contextlib.suppress(OSError):  # the cache may be read-only
            Path(directory, f"{cache_key}-cache").unlink()
        raise  # JAX reports it as a warning, and compiles


def jit(function: Callable, layout: MeshLayout, out_shardings: Any, **options: Any) -> Any:
    """Calls `jax.jit` with the compiler options for the devices of `layout`.

    On the CPU it requests 512-bit vectors, which the CPU kernels use. XLA defaults to 256 bits.
    """
    compiler_options = {"xla_cpu_prefer_vector_width": 512} if layout.is_cpu else None
    return jax.jit(
        function, out_shardings=out_shardings, compiler_options=compiler_options, **options
    )
