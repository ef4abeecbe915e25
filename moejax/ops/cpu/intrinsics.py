"""Raw memory access and C calls for numba code. An address is an int64.

The kernels have two kinds of function. A `@jitable` function is Python that numba compiles. A
function that takes a `builder` runs at compile time and emits LLVM IR, and
`@declare_llvm_intrinsic` makes it callable from `@jitable` code.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

CACHE_LINE_BYTES = 64
HUGE_PAGE_BYTES = 2 << 20
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
_MADV_HUGEPAGE = 14

# For functions that only numba code calls. Unlike `njit`, it generates no Python wrapper and no
# specialization for each literal argument, so it compiles faster.
jitable = register_jitable(error_model="numpy")


def define_intrinsic(resolve_types: Callable[..., Any]) -> Any:
    """Applies `numba.intrinsic`, whose stubs wrongly count the typing context as an argument."""
    return intrinsic(resolve_types)


def declare_llvm_intrinsic(emit_body: Callable[..., Value | None]) -> Any:
    """Turns `emit_body(builder, *values)`, which emits LLVM IR, into a function for numba code.

    The arguments and the result are all int64.
    """

    def generate_code(context: Any, builder: IRBuilder, signature: Any, arguments: Any) -> Value:
        values = cgutils.unpack_tuple(builder, arguments[0])
        int64_values = [
            context.cast(builder, value, value_type, types.int64)
            for value, value_type in zip(values, signature.args[0], strict=True)
        ]
        result = emit_body(builder, *int64_values)
        return I64(0) if result is None else result

    def resolve_types(_typing_context: Any, *argument_types: Any) -> Any:
        return types.int64(types.StarArgTuple.from_types(argument_types)), generate_code

    return define_intrinsic(resolve_types)


def build_jump_table(functions: Sequence[Callable[..., None]]) -> Any:
    """Returns `call(index, arguments)`, which runs `functions[index](*arguments)` in numba code.

    numba cannot index a sequence of `@jitable` functions. An index out of range does nothing.
    """

    def resolve_types(typing_context: Any, _index_type: Any, argument_types: Any) -> Any:
        def generate_code(context: Any, builder: IRBuilder, _signature: Any, values: Any) -> None:
            index, arguments = values
            for function_index, function in enumerate(functions):
                function_type = typing_context.resolve_value_type(function)
                signature = function_type.get_call_type(typing_context, tuple(argument_types), {})
                emit_function_call = context.get_function(function_type, signature)
                with builder.if_then(builder.icmp_signed("==", index, I64(function_index))):
                    emit_function_call(builder, cgutils.unpack_tuple(builder, arguments))

        return types.void(types.int64, argument_types), generate_code

    return define_intrinsic(resolve_types)


def to_pointer(builder: IRBuilder, address: Value, pointee: ir.Type = I8, offset: int = 0) -> Value:
    """Returns `address + offset` as a pointer to `pointee`. `offset` is in bytes."""
    base = builder.inttoptr(address, I8.as_pointer())
    return builder.bitcast(builder.gep(base, [I64(offset)]), pointee.as_pointer())


def emit_call(builder: IRBuilder, name: str, result_type: ir.Type, *arguments: Value) -> Value:
    """Emits a call to an LLVM intrinsic, or to a symbol of this process."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def _get_i64_pointer(builder: IRBuilder, address: Value, index: Value) -> Value:
    return builder.gep(to_pointer(builder, address, I64), [index])


@declare_llvm_intrinsic
def load_i64(builder: IRBuilder, address: Value, index: Value) -> Value:
    """Returns element `index` of the int64 array at `address`."""
    return builder.load(_get_i64_pointer(builder, address, index))


@declare_llvm_intrinsic
def load_i32(builder: IRBuilder, address: Value, index: Value) -> Value:
    """Returns element `index` of the int32 array at `address`."""
    element = builder.load(builder.gep(to_pointer(builder, address, I32), [index]))
    return builder.sext(element, I64)


@declare_llvm_intrinsic
def store_i64(builder: IRBuilder, address: Value, index: Value, value: Value) -> None:
    """Sets element `index` of the int64 array at `address`."""
    builder.store(value, _get_i64_pointer(builder, address, index))


@declare_llvm_intrinsic
def fetch_add(builder: IRBuilder, address: Value, index: Value, increment: Value) -> Value:
    """Atomically adds `increment` to an int64 element, and returns its previous value."""
    pointer = _get_i64_pointer(builder, address, index)
    return builder.atomic_rmw("add", pointer, increment, "acq_rel")


@declare_llvm_intrinsic
def compare_exchange(
    builder: IRBuilder, address: Value, index: Value, expected: Value, desired: Value
) -> Value:
    """Atomically sets an int64 element to `desired` if it is `expected`. Returns 1 if it did."""
    pointer = _get_i64_pointer(builder, address, index)
    result = builder.cmpxchg(pointer, expected, desired, "acq_rel", "acquire")
    return builder.zext(builder.extract_value(result, 1), I64)


@define_intrinsic
def store_tuple(_typing_context: Any, _address_type: Any, tuple_type: Any) -> Any:
    """`store_tuple(address, value)` stores a tuple of numbers, which may be nested."""

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, values: Any) -> None:
        address, value = values
        builder.store(value, to_pointer(builder, address, value.type))

    return types.void(types.int64, tuple_type), generate_code


@define_intrinsic
def load_tuple(_typing_context: Any, _address_type: Any, tuple_type: Any) -> Any:
    """`load_tuple(address, prototype)` loads a stored tuple of the same type as `prototype`."""

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, values: Any) -> Value:
        address, prototype = values
        return builder.load(to_pointer(builder, address, prototype.type))

    return tuple_type(types.int64, tuple_type), generate_code


@define_intrinsic
def _to_float32_pointer(_typing_context: Any, _address_type: Any) -> Any:
    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, values: Any) -> Value:
        return to_pointer(builder, values[0], ir.FloatType())

    return types.CPointer(types.float32)(types.int64), generate_code


@jitable
def view_float32(address: int, row_count: int, column_count: int) -> Any:
    """Returns the memory at `address` as a float32 matrix, without copying."""
    return carray(_to_float32_pointer(address), (row_count, column_count))


@declare_llvm_intrinsic
def copy_bytes(builder: IRBuilder, destination: Value, source: Value, byte_count: Value) -> None:
    cgutils.raw_memcpy(
        builder, to_pointer(builder, destination), to_pointer(builder, source), byte_count, 1
    )


@declare_llvm_intrinsic
def zero_bytes(builder: IRBuilder, address: Value, byte_count: Value) -> None:
    cgutils.memset(builder, to_pointer(builder, address), byte_count, 0)


def emit_prefetch(
    builder: IRBuilder, address: Value, byte_count: int = 1, cache_level: int = 2
) -> None:
    """Emits prefetches of `byte_count` bytes into `cache_level`. `address` need not be valid."""
    is_write = I32(0)
    locality = I32(4 - cache_level)
    is_data = I32(1)
    for offset in range(0, byte_count, CACHE_LINE_BYTES):
        pointer = to_pointer(builder, address, offset=offset)
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, is_write, locality, is_data)


prefetch_cache_line = declare_llvm_intrinsic(emit_prefetch)


@declare_llvm_intrinsic
def allocate_memory(builder: IRBuilder, byte_count: Value) -> Value:
    return builder.ptrtoint(emit_call(builder, "malloc", I8.as_pointer(), byte_count), I64)


@declare_llvm_intrinsic
def free_memory(builder: IRBuilder, address: Value) -> None:
    emit_call(builder, "free", ir.VoidType(), to_pointer(builder, address))


@declare_llvm_intrinsic
def advise_huge_pages(builder: IRBuilder, address: Value, byte_count: Value) -> None:
    if sys.platform == "linux":
        pointer = to_pointer(builder, address)
        emit_call(builder, "madvise", I32, pointer, byte_count, I32(_MADV_HUGEPAGE))


@declare_llvm_intrinsic
def yield_processor(builder: IRBuilder) -> None:
    emit_call(builder, "sched_yield", I32)


@declare_llvm_intrinsic
def call_function_pointer(builder: IRBuilder, function: Value, argument: Value) -> Value:
    """Calls the C function at the address `function`, which takes and returns a pointer."""
    pointer = builder.inttoptr(function, ir.FunctionType(I64, [I64]).as_pointer())
    return builder.call(pointer, [argument])


@jitable
def align_address_to_cache_line(address: int) -> int:
    return address + -address % CACHE_LINE_BYTES


@jitable
def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
