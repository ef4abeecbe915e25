"""XLA's C FFI, for handlers written in numba: buffers, attributes and the thread pool.

A `frame` is the address of an `XLA_FFI_CallFrame`. Field indices count 8-byte words in the structs
of jaxlib's `xla/ffi/api/c_api.h`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from moejax.ops.cpu.intrinsics import (
    allocate_memory,
    call_function_pointer,
    free_memory,
    jitable,
    load_i32,
    load_i64,
    store_i64,
)

# `launch(arrays, attributes, *output_shapes)` calls one kernel, and returns its float32 outputs.
type Launcher = Callable[..., Sequence[Array]]

# Version 0.3. A version that jaxlib rejects disables its whole CPU backend.
_API_VERSION = 3 << 32
_DTYPE_BFLOAT16 = 16
_EXTENSION_TYPE_METADATA = 1
_KERNEL_ID_INDEX = 0

# Fields of XLA_FFI_CallFrame.
_FRAME_EXTENSION = 1
_FRAME_API = 2
_FRAME_CONTEXT = 3
_FRAME_OPERANDS = 9
_FRAME_RESULTS = 14
_FRAME_ATTRIBUTES = 20
# Fields of XLA_FFI_Buffer.
_BUFFER_DTYPE_I32 = 4  # counts 4-byte words
_BUFFER_DATA = 3
_BUFFER_DIMS = 5
# Function pointers in XLA_FFI_Api.
_API_DESTROY_ERROR = 8
_API_SCHEDULE_TASK = 17
_API_GET_THREAD_COUNT = 18


def encode_attributes(kernel_id: int, attributes: Any) -> dict[str, np.int64]:
    """Returns the FFI attributes of a call: `kernel_id`, then the named tuple `attributes`.

    XLA sorts attributes by name, so each name starts with its index.
    """
    values = {"kernel_id": kernel_id} | (attributes._asdict() if attributes else {})
    return {
        f"a{index:02}_{name}": np.int64(value) for index, (name, value) in enumerate(values.items())
    }


def build_attribute_indices[Attributes](attributes_type: type[Attributes]) -> Attributes:
    """Returns a named tuple that holds, in each field, that field's index for `get_attribute`."""
    first_index = _KERNEL_ID_INDEX + 1
    field_count = len(attributes_type.__annotations__)
    return attributes_type(*range(first_index, first_index + field_count))


@jitable
def answer_metadata_query(frame: int) -> bool:
    """Reports the API version if XLA called the handler to query it. Returns whether it did."""
    extension = load_i64(frame, _FRAME_EXTENSION)
    if extension == 0 or load_i32(extension, 2) != _EXTENSION_TYPE_METADATA:
        return False
    metadata = load_i64(extension, 3)
    store_i64(metadata, 3, _API_VERSION)
    store_i64(metadata, 4, 0)  # no traits
    store_i64(metadata, 5, 0)  # no state
    return True


@jitable
def get_operand(frame: int, index: int) -> int:
    """Returns the buffer of operand `index`."""
    return load_i64(load_i64(frame, _FRAME_OPERANDS), index)


@jitable
def get_result(frame: int, index: int) -> int:
    """Returns the buffer of result `index`."""
    return load_i64(load_i64(frame, _FRAME_RESULTS), index)


@jitable
def get_attribute(frame: int, index: int) -> int:
    """Returns the int64 attribute at `index`, which comes from `build_attribute_indices`."""
    scalar = load_i64(load_i64(frame, _FRAME_ATTRIBUTES), index)
    return load_i64(load_i64(scalar, 1), 0)


@jitable
def get_kernel_id(frame: int) -> int:
    return get_attribute(frame, _KERNEL_ID_INDEX)


@jitable
def get_itemsize(buffer: int) -> int:
    """Returns the element size of a bfloat16 or float32 buffer, in bytes."""
    return 2 if load_i32(buffer, _BUFFER_DTYPE_I32) == _DTYPE_BFLOAT16 else 4


@jitable
def get_data_address(buffer: int) -> int:
    """Returns the address of the first element of `buffer`."""
    return load_i64(buffer, _BUFFER_DATA)


@jitable
def get_dimension_size(buffer: int, axis: int) -> int:
    return load_i64(load_i64(buffer, _BUFFER_DIMS), axis)


@jitable
def get_operand_data(frame: int, index: int) -> int:
    return get_data_address(get_operand(frame, index))


@jitable
def get_result_data(frame: int, index: int) -> int:
    return get_data_address(get_result(frame, index))


@jitable
def get_thread_count(frame: int) -> int:
    """Returns the size of XLA's thread pool, or 1 if the query fails."""
    output = allocate_memory(8)
    succeeded = _call_xla_api(frame, _API_GET_THREAD_COUNT, output, 0, 1)
    thread_count = load_i64(output, 0) if succeeded else 1
    free_memory(output)
    return thread_count


@jitable
def schedule_task(frame: int, function: int, argument: int) -> bool:
    """Schedules `function(argument)` on XLA's thread pool. Returns whether that succeeded."""
    return _call_xla_api(frame, _API_SCHEDULE_TASK, function, argument, 2)


@jitable
def _call_xla_api(
    frame: int, function_index: int, first: int, second: int, field_count: int
) -> bool:
    """Calls a function of `XLA_FFI_Api`, and returns whether it succeeded.

    Its argument struct holds the struct's size, a null extension, the context, and then
    `field_count` more fields, which are `first` and `second`.
    """
    api = load_i64(frame, _FRAME_API)
    arguments = allocate_memory(40)
    fields = (24 + 8 * field_count, 0, load_i64(frame, _FRAME_CONTEXT), first, second)
    for index, value in enumerate(fields):
        store_i64(arguments, index, value)
    error = call_function_pointer(load_i64(api, function_index), arguments)
    if error:
        store_i64(arguments, 0, 24)
        store_i64(arguments, 2, error)
        call_function_pointer(load_i64(api, _API_DESTROY_ERROR), arguments)
    free_memory(arguments)
    return error == 0
