"""Rectangular regions of arrays, represented as one slice per axis."""

Shape = tuple[int, ...]
Index = tuple[slice, ...]


def make_index(origin: Shape, shape: Shape) -> Index:
    """Returns the region of size `shape` whose first element is at `origin`."""
    return tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))


def make_full_index(shape: Shape) -> Index:
    """Returns the region that covers an array of `shape`, with explicit bounds."""
    return tuple(slice(0, size) for size in shape)


def get_origin(index: Index) -> Shape:
    """Returns the coordinates of the first element of `index`."""
    return tuple(axis_slice.start or 0 for axis_slice in index)


def get_index_shape(index: Index) -> Shape:
    """Returns the size of `index`, whose slices must have explicit bounds and no step."""
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in index)


def intersect_indices(first: Index, second: Index) -> Index | None:
    """Returns the intersection of two regions, or None if it is empty."""
    intersection = tuple(
        slice(max(first_slice.start, second_slice.start), min(first_slice.stop, second_slice.stop))
        for first_slice, second_slice in zip(first, second, strict=True)
    )
    is_empty = any(axis_slice.start >= axis_slice.stop for axis_slice in intersection)
    return None if is_empty else intersection


def get_relative_index(inner: Index, outer: Index) -> Index:
    """Returns `inner` in the coordinates of an array that contains only the region `outer`."""
    return tuple(
        slice(inner_slice.start - outer_slice.start, inner_slice.stop - outer_slice.start)
        for inner_slice, outer_slice in zip(inner, outer, strict=True)
    )
