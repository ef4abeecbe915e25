"""Views of a lazy tensor read the same values from every type of local source."""

import numpy as np
import pytest
import tensorstore as ts

from moejax.checkpoint.sources import TensorStoreArray
from moejax.checkpoint.tensor import LazyTensor, read_fused_parts

VALUES = np.arange(2 * 6 * 8, dtype=np.float32).reshape(2, 6, 8)
TENSORS = {
    "memory": LazyTensor.from_array("w", VALUES),
    "virtual": LazyTensor.from_function("w", VALUES.shape, "f4", VALUES.__getitem__, (1, 4, 3)),
    "tensorstore": LazyTensor(
        "w", VALUES.shape, VALUES.dtype, lambda: TensorStoreArray("w", ts.array(VALUES))
    ),
}


@pytest.mark.parametrize("source_name", TENSORS)
@pytest.mark.parametrize(
    "part_slices", [np.s_[:3, 3:], np.s_[::2, 1::2]], ids=["concatenated", "interleaved"]
)
def test_fused_parts_of_transposed_tensor_match_numpy(source_name, part_slices):
    parts = [TENSORS[source_name].mT.select_region((..., part_slice)) for part_slice in part_slices]
    index = np.s_[1:2, 2:7, 1:3]
    outputs = np.empty((2, 1, 5, 2), np.float32)
    read_fused_parts(parts, index, outputs)
    for part, part_slice, output in zip(parts, part_slices, outputs, strict=True):
        np.testing.assert_array_equal(part.read(), VALUES.mT[..., part_slice])
        np.testing.assert_array_equal(output, VALUES.mT[..., part_slice][index])
