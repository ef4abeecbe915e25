"""Runs one task of a CPU matmul on the current thread. Every CPU kernel is built from these."""

from llvmlite.ir import IRBuilder, Value

from moejax.ops.cpu import gemm, gemm_microkernels, gemv
from moejax.ops.cpu.dequantize import TRANSPOSED
from moejax.ops.cpu.intrinsics import (
    CACHE_LINE_BYTES,
    I64,
    align_address_to_cache_line,
    allocate_memory,
    ceil_div,
    copy_bytes,
    declare_llvm_intrinsic,
    emit_call,
    free_memory,
    jitable,
    load_i64,
    load_tuple,
    store_i64,
    store_tuple,
    view_float32,
    zero_bytes,
)
from moejax.ops.cpu.matmul_args import (
    ACCUMULATORS,
    BIASES,
    PADDING,
    PANEL,
    ROW_INDICES,
    SCALES,
    TASK_ARGUMENTS,
    UNQUANTIZED,
    MatmulArgs,
    Task,
    uses_full_k_panel,
)
from moejax.ops.cpu.simd import BLOCK_K, LANES, TILE_N

RUN_TASK_SYMBOL = "moejax_run_task"
# Has the type of the tuple that `run_task` stores.
_ARGUMENTS_PROTOTYPE = (MatmulArgs(0, 0, UNQUANTIZED, *[0] * 11), Task(*[0] * 7), 0)
_DEQUANTIZED_COLUMNS = max(TILE_N, BLOCK_K)


@jitable
def run_task(args: MatmulArgs, task: Task, output: int, scratch: int) -> None:
    """Writes the task's rows and columns of the float32 matrix `output`.

    The call goes through a C function, because numba would otherwise optimize the whole matmul
    again for every caller.
    """
    store_tuple(scratch + TASK_ARGUMENTS, (args, task, output))
    _call_task_symbol(scratch)


@declare_llvm_intrinsic
def _call_task_symbol(builder: IRBuilder, scratch: Value) -> None:
    emit_call(builder, RUN_TASK_SYMBOL, I64, scratch)


@jitable
def run_stored_task(scratch: int) -> None:
    """Runs the task that `run_task` stored. This is the body of `RUN_TASK_SYMBOL`."""
    args, task, output = load_tuple(scratch + TASK_ARGUMENTS, _ARGUMENTS_PROTOTYPE)
    _compute_task(args, task, output, scratch)


@jitable
def _compute_task(args: MatmulArgs, task: Task, output: int, scratch: int) -> None:
    has_full_vectors = task.column_count >= LANES and args.in_features % BLOCK_K == 0
    if (
        args.layout == TRANSPOSED
        and task.row_count <= gemv.MAX_TRANSPOSED_ROWS
        and has_full_vectors
    ):
        gemv.multiply_transposed_weights(args, task, output)
        return

    tile_count = ceil_div(task.column_count, TILE_N)
    accumulators = scratch + ACCUMULATORS
    zero_bytes(accumulators, 4 * task.row_count * tile_count * TILE_N)
    gemv_k_stop = task.k_start
    gemv_tile_count = 0
    if (
        task.row_count <= gemv.get_max_rows(args)
        and task.column_count >= TILE_N
        and not uses_full_k_panel(args)
    ):
        gemv_k_stop = max(task.k_start, task.k_stop - task.k_stop % BLOCK_K)
        gemv_tile_count = task.column_count // TILE_N
        if args.quant.bits:
            gemv.multiply_quantized_weights(args, task, gemv_k_stop, gemv_tile_count, scratch)
        else:
            gemv.multiply_unquantized_weights(args, task, gemv_k_stop, gemv_tile_count, scratch)
    # GEMM computes the remainder: the last partial block of GEMV's tiles, and all other tiles.
    for k_start, tile_start, tile_stop in (
        (gemv_k_stop, 0, gemv_tile_count),
        (task.k_start, gemv_tile_count, tile_count),
    ):
        if k_start < task.k_stop and tile_start < tile_stop:
            gemm.multiply_panels(args, task, k_start, tile_start, tile_stop, scratch)

    for row in range(task.row_count):
        output_row = load_i64(task.row_indices, row)
        destination = output + 4 * (output_row * args.out_features + task.first_column)
        for tile in range(tile_count):
            source = accumulators + 4 * TILE_N * (tile * task.row_count + row)
            copy_bytes(
                destination + 4 * TILE_N * tile,
                source,
                4 * min(TILE_N, task.column_count - tile * TILE_N),
            )


@jitable
def run_dequantizing_task(args: MatmulArgs, stored_layout: int, task: Task, scratch: int) -> None:
    """Runs a task on transposed quantized weights, as the gradient of x requires.

    Their scales vary along the contracted axis, so they cannot be applied to accumulators. The
    weights of a few output columns at a time are dequantized into a buffer instead.
    """
    quant = args.quant
    itemsize = args.itemsize
    buffer_stride = ceil_div(args.in_features, TILE_N) * TILE_N * itemsize + CACHE_LINE_BYTES
    allocation = allocate_memory(_DEQUANTIZED_COLUMNS * buffer_stride + CACHE_LINE_BYTES)
    buffer = align_address_to_cache_line(allocation)
    # The weights as they are stored: this call's output features are their input features.
    stored_args = MatmulArgs(
        x=0,
        weights=args.weights,
        quant=quant,
        group_ids=0,
        output=0,
        layout=stored_layout,
        itemsize=4,
        in_features=args.out_features,
        out_features=args.in_features,
        output_row_count=args.output_row_count,
        top_k=args.top_k,
        num_groups=args.num_groups,
        row_count=args.row_count,
        row_stride=args.row_stride,
    )
    zero_bytes(scratch + BIASES, PADDING - BIASES)
    column_stop = task.first_column + task.column_count
    for first_column in range(task.first_column, column_stop, _DEQUANTIZED_COLUMNS):
        column_count = min(_DEQUANTIZED_COLUMNS, column_stop - first_column)
        for column in range(first_column, first_column + column_count, BLOCK_K):
            for k_start in range(0, args.in_features, TILE_N):
                gemm.unpack_block(stored_args, task.group, column, 0, k_start, scratch)
                for offset in range(0, BLOCK_K, quant.segment_size):
                    segment_base = scratch + 4 * TILE_N * (offset // quant.segment_size)
                    values = scratch + PANEL + 4 * TILE_N * offset
                    scales = segment_base + SCALES
                    buffer_row = column - first_column + offset
                    destination = buffer + buffer_row * buffer_stride + k_start * itemsize
                    gemm_microkernels.dequantize_panel(
                        itemsize,
                        quant.segment_size,
                        values,
                        scales,
                        segment_base + BIASES,
                        destination,
                        buffer_stride,
                    )
        buffer_args = MatmulArgs(
            x=args.x,
            weights=buffer - first_column * buffer_stride,
            quant=UNQUANTIZED,
            group_ids=0,
            output=0,
            layout=TRANSPOSED,
            itemsize=itemsize,
            in_features=args.in_features,
            out_features=args.out_features,
            output_row_count=args.output_row_count,
            top_k=args.top_k,
            num_groups=args.num_groups,
            row_count=0,
            row_stride=buffer_stride,
        )
        buffer_task = Task(
            0, task.row_indices, task.row_count, 0, args.in_features, first_column, column_count
        )
        run_task(buffer_args, buffer_task, args.output, scratch)
    free_memory(allocation)


@jitable
def multiply_dense_weights(
    x: int,
    weights: int,
    layout: int,
    output: int,
    dimensions: tuple[int, int, int],
    itemsize: int,
    scratch: int,
) -> None:
    """Computes `output = x @ weights` for contiguous unquantized matrices, as a single task."""
    _, in_features, out_features = dimensions
    row_stride = itemsize * (in_features if layout == TRANSPOSED else out_features)
    multiply_strided_weights(x, weights, row_stride, layout, output, dimensions, itemsize, scratch)


@jitable
def multiply_strided_weights(
    x: int,
    weights: int,
    row_stride: int,
    layout: int,
    output: int,
    dimensions: tuple[int, int, int],
    itemsize: int,
    scratch: int,
) -> None:
    """Computes `output = x @ weights`, where the stored rows of `weights` are `row_stride` apart.

    `dimensions` is `(row_count, in_features, out_features)`. The result must fit `MAX_TASK_ROWS`
    and `ACCUMULATOR_BYTES`.
    """
    row_count, in_features, out_features = dimensions
    for row in range(row_count):
        store_i64(scratch + ROW_INDICES, row, row)
    args = MatmulArgs(
        x=x,
        weights=weights,
        quant=UNQUANTIZED,
        group_ids=0,
        output=0,
        layout=layout,
        itemsize=itemsize,
        in_features=in_features,
        out_features=out_features,
        output_row_count=row_count,
        top_k=1,
        num_groups=1,
        row_count=0,
        row_stride=row_stride,
    )
    task = Task(0, scratch + ROW_INDICES, row_count, 0, in_features, 0, out_features)
    run_task(args, task, output, scratch)


@jitable
def accumulate_float32(destination: int, source: int, count: int) -> None:
    """Computes `destination[:count] += source[:count]`."""
    sums = view_float32(destination, 1, count)
    addends = view_float32(source, 1, count)
    for index in range(count):
        sums[0, index] += addends[0, index]


@jitable
def copy_row_to_column(
    itemsize: int, source: int, count: int, destination: int, column_count: int
) -> None:
    """Copies `count` consecutive elements into one column of a matrix of `column_count` columns."""
    for index in range(count):
        if itemsize == 2:  # a constant size compiles the copy to one instruction
            copy_bytes(destination + 2 * index * column_count, source + 2 * index, 2)
        else:
            copy_bytes(destination + 4 * index * column_count, source + 4 * index, 4)
