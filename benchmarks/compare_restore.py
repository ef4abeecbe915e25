"""Times a restore beside direct tensorstore reads of the same arrays, each in a new process.

python -m benchmarks.compare_restore DIRECTORY [--quantize mxfp4] [--rounds 3]
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts

import moejax
from benchmarks.processes import run_in_subprocess
from moejax.tools.bench import get_peak_host_bytes

Job = Callable[[Path, str | None], None]


def read_arrays(directory: Path, quantize: str | None) -> None:
    """Reads on every core. With `quantize` it keeps no array, since they may not fit in memory."""

    def read_array(entry: dict[str, Any]) -> np.ndarray | None:
        spec = {"driver": "zarr", "kvstore": f"file://{directory / entry['path']}"}
        array = ts.open(spec).result().read().result()
        return None if quantize else array

    index = json.loads((directory / "tensorstore_index.json").read_text())
    with ThreadPoolExecutor((os.process_cpu_count() or 1) + 1) as pool:
        list(pool.map(read_array, index["prefixes"]["model"]))


def restore_model(directory: Path, quantize: str | None) -> None:
    moejax.load(directory, quantize=quantize, progress=False)


def measure_job(job: Job, directory: Path, quantize: str | None) -> tuple[float, int]:
    """Returns the job's seconds and the process's peak memory in bytes."""
    start_time = time.perf_counter()
    job(directory, quantize)
    return time.perf_counter() - start_time, get_peak_host_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--quantize")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    directory = options.directory.resolve()
    durations: dict[Job, list[float]] = {read_arrays: [], restore_model: []}
    for job in list(durations) * options.rounds:
        seconds, peak_bytes = run_in_subprocess(measure_job, job, directory, options.quantize)
        print(f"{job.__name__:14} {seconds:6.1f} s, peak {peak_bytes / 1e9:5.2f} GB", flush=True)
        durations[job].append(seconds)
    ratio = statistics.median(durations[restore_model]) / statistics.median(durations[read_arrays])
    print(f"the median restore takes {ratio:.2f} times the median direct read")


if __name__ == "__main__":
    main()
