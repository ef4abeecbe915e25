"""CPU kernels. numba compiles them, and XLA calls them through its FFI with no Python in between.

The modules, from the entry point down:

- `dispatch`, `ffi`, `threads`: registration, XLA's call frame, and its thread pool.
- `matmul`, `weight_grad`, `attention`, `attention_grad`: each splits one op into tasks.
- `task`, `matmul_args`: the single-threaded matmul that all of them use, and its arguments.
- `gemv`, `gemm`: that matmul's loops, for few rows and for many rows.
- `gemv_microkernels`, `gemm_microkernels`, `dequantize`, `softmax`: vector code, as LLVM IR.
- `simd`, `intrinsics`: vector and raw-memory primitives.
- `roofline`: measures the machine's peak memory bandwidth and FLOP/s, for benchmarks.
"""
