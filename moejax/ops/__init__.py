"""The compute-heavy operations, applied to one device's shard of the data.

`grouped_matmul` and `attention` are the base ops. `moe_mlp`, `attend_with_cache`,
`add_and_normalize` and `multi_projection` are fused ops, whose reference implementations are
composed of the base ops. `kernel_table` lists every kernel, and `registry` selects among them.
"""
