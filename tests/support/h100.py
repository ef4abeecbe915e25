"""XLA's description of an H100, with which its CUDA plugin compiles where there is no GPU."""

import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

_DESCRIPTION = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800  device_memory_size: 84978434048
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98  memory_bandwidth: 3352320000000
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  cuda_compute_capability { major: 9  minor: 0  feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9  minor: 22 }
runtime_version { major: 13 }
"""
NO_AUTOTUNING = {"xla_gpu_autotune_level": 0}  # Autotuning would time candidates on the device.


def make_mesh(device_count):
    """Returns an expert-parallel mesh of H100s that can be compiled for, but not run on."""
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=_DESCRIPTION, topology=f"1x1x{device_count}"
    )
    return Mesh(np.array(topology.devices), "expert")
