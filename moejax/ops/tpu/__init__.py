"""The TPU backend: JAX's kernels where they apply, and custom Pallas kernels for the rest."""
