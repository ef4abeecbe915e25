"""The tunable tile sizes of the Hopper kernels. The defaults are for an H100."""

import dataclasses

WARPGROUP_ROWS = 64  # The rows of the left operand of one WGMMA instruction.
# Enough thread blocks to keep 132 multiprocessors busy while each waits on memory.
TARGET_GRID_SIZE = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulConfig:
    """The tiling of the grouped matmul.

    Attributes:
        min_block_m: The minimum number of token rows in a tile. It is a multiple of 8.
        max_block_m: The maximum number of rows, for bfloat16 activations.
        max_block_m_float32: The maximum for float32 activations, which are split into three terms.
        block_n: The output columns of a thread block, a multiple of `WARPGROUP_ROWS`.
        large_block_n: Replaces `block_n` for tiles with more than `large_tile_threshold` rows.
        large_tile_threshold: See `large_block_n`.
        min_groups_per_row: With at least this many groups per row, each row gets its own tile.
        target_grid_size: Split-K adds thread blocks up to this number.
        num_stages: The depth of the pipeline of copies to shared memory.
    """

    min_block_m: int = 8
    max_block_m: int = 128
    max_block_m_float32: int = 8
    block_n: int = WARPGROUP_ROWS
    large_block_n: int = 2 * WARPGROUP_ROWS
    large_tile_threshold: int = 32
    min_groups_per_row: int = 4
    target_grid_size: int = TARGET_GRID_SIZE
    num_stages: int = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The tiling of attention.

    Attributes:
        block_q: The query rows of a thread block, a multiple of `WARPGROUP_ROWS`.
        large_block_q: Replaces `block_q` for bfloat16 heads of up to 64, if there are more rows.
        block_kv: The keys of one pipeline step.
        min_blocks_per_split: The minimum number of key blocks that justifies a split.
        target_grid_size: Splitting the keys adds thread blocks up to this number.
        num_stages: The depth of the pipeline of copies to shared memory.
    """

    block_q: int = WARPGROUP_ROWS
    large_block_q: int = 2 * WARPGROUP_ROWS
    block_kv: int = 64
    min_blocks_per_split: int = 2
    target_grid_size: int = TARGET_GRID_SIZE // 4
    num_stages: int = 2


DEFAULT_MATMUL_CONFIG = MatmulConfig()
DEFAULT_ATTENTION_CONFIG = AttentionConfig()
