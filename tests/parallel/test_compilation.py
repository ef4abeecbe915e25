"""JAX's compilation cache on disk."""

import json

from tests.support.helpers import run_python

PROGRAM = """
import json, sys, warnings
from pathlib import Path
import jax
from moejax.parallel.compilation import enable_compilation_cache

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
enable_compilation_cache()
hits = []
jax.monitoring.register_event_listener(lambda event: hits.append(event.endswith("cache_hits")))

def compile_and_run():
    jax.clear_caches()
    hits.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = int(jax.jit(lambda x: 3 * x)(14))
    return {"result": result, "hits": sum(hits), "warnings": len(caught)}

compile_and_run()
[entry] = Path(sys.argv[1]).glob("*-cache")
runs = []
for kept_bytes in (100, 0):
    entry.write_bytes(entry.read_bytes()[:kept_bytes])
    runs.append([compile_and_run(), compile_and_run()])
print(json.dumps(runs))
"""


def test_compilation_cache_replaces_truncated_entry(tmp_path):
    recompiled = {"result": 42, "hits": 0, "warnings": 1}
    cached = {"result": 42, "hits": 1, "warnings": 0}
    runs = json.loads(run_python("-c", PROGRAM, tmp_path).stdout)
    assert runs == [[recompiled, cached]] * 2
