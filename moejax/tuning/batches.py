"""Packs tokenized examples into rows, and groups the rows into shuffled batches."""

import bisect
import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jaxtyping import Bool, Int

from moejax.errors import MoejaxError
from moejax.models.config import Config
from moejax.utils.math import ceil_div, get_bucket_length
from moejax.utils.validation import validate_integer

BATCH_DTYPES = (np.int32, np.bool_, np.int32)  # in the order of `Batch`'s fields
MAX_SEED = 2**32 - 1

_DEFAULT_LENGTH = 512
_ACCEPTED_VALUES = {
    "mask": "booleans, or 0 and 1 (to weight tokens, multiply the result of token_logprobs)",
    "segments": "32-bit integers",
}


class Example(NamedTuple):
    """One tokenized training record, as `read_examples` returns it.

    Attributes:
        tokens: The token ids, `[seq_len]`.
        mask: True for the tokens that are included in the loss, `[seq_len]`.
        source_location: The record's file and line, for error messages.
        splittable: Whether the example may be split across rows. A conversation may not.
    """

    tokens: Int[np.ndarray, " seq_len"]
    mask: Bool[np.ndarray, " seq_len"]
    source_location: str
    splittable: bool = False


class Batch(NamedTuple):
    """The inputs of one training step, with the meanings that they have in `token_logprobs`.

    Attributes:
        tokens: The token ids, `[batch, seq_len]`.
        mask: True for the tokens that are included in the loss. None includes all of them.
        segments: The segment ids of packed sequences, with 0 for padding. None makes each row one
            sequence.
    """

    tokens: Any
    mask: Any = None
    segments: Any = None


class Batches(Sequence[Batch]):
    """The shuffled batches of one epoch. `get_batch` also reaches later epochs.

    Text that is longer than a row is split across rows, and no token is dropped.

    Args:
        examples: The result of `read_examples`.
        batch_size: The number of rows in a batch.
        length: The number of tokens in a row. The default is 512, less if the examples would not
            fill that, and more if a conversation needs it.
        pack: Whether several examples share a row. They do not attend to each other.
        seed: The seed for shuffling. Each epoch has its own order.

    Attributes:
        batch_size: The number of rows in a batch.
        length: The number of tokens in a row.
        rows: The examples, or parts of examples, in each row.

    Raises:
        MoejaxError: If an argument is invalid, or a conversation is longer than `length`.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        *,
        batch_size: int = 8,
        length: int | None = None,
        pack: bool = True,
        seed: int = 0,
    ) -> None:
        self.batch_size = validate_integer("batch_size", batch_size, minimum=1)
        self._seed = validate_integer("seed", seed, minimum=0, maximum=MAX_SEED)
        if not examples or not all(isinstance(example, Example) for example in examples):
            raise MoejaxError(
                f"examples must be a non-empty list from read_examples, got {examples!r:.80}"
            )
        if length is None:
            length = get_default_length(examples, pack)
        self.length = validate_integer("length", length, minimum=2)
        chunks = [chunk for example in examples for chunk in _split_example(example, self.length)]
        self.rows = _pack_examples(chunks, self.length) if pack else [[chunk] for chunk in chunks]

    def __len__(self) -> int:
        return ceil_div(len(self.rows), self.batch_size)

    def __getitem__(self, index: Any) -> Any:
        steps = range(len(self))[index]
        if isinstance(steps, range):
            return [self.get_batch(step) for step in steps]
        return self.get_batch(steps)

    def get_batch(self, step: int) -> Batch:
        """Builds the batch for a training step.

        An epoch's rows are spread evenly over its batches, so the last is not nearly empty.

        Args:
            step: The index of the step, from 0. It may exceed the length of one epoch.

        Returns:
            A batch of `[batch_size, length]` arrays. Unused positions have segment id 0.
        """
        epoch, batch_index = divmod(step, len(self))
        permutation = _get_permutation(self._seed, epoch, len(self.rows))
        batch = Batch(*(np.zeros((self.batch_size, self.length), dtype) for dtype in BATCH_DTYPES))
        for batch_row, row_index in enumerate(permutation[batch_index :: len(self)]):
            start = 0
            for segment_id, example in enumerate(self.rows[row_index], 1):
                stop = start + len(example.tokens)
                batch.tokens[batch_row, start:stop] = example.tokens
                batch.mask[batch_row, start:stop] = example.mask
                batch.segments[batch_row, start:stop] = segment_id
                start = stop
        return batch

    @property
    def digest(self) -> str:
        """A hash of the contents and the order of the batches."""
        layout = (self.batch_size, self.length, self._seed, len(self.rows))
        hasher = xxhash.xxh3_64(repr(layout).encode())
        for row in self.rows:
            for example in row:
                hasher.update(example.tokens.tobytes() + example.mask.tobytes())
        return hasher.hexdigest()


def get_default_length(examples: Sequence[Example], pack: bool) -> int:
    """Returns the default row length, which fits every example that cannot be split."""
    min_length = max((len(x.tokens) for x in examples if not x.splittable), default=1)
    lengths = [len(example.tokens) for example in examples]
    fillable_length = sum(lengths) if pack else max(lengths)
    return get_bucket_length(max(min_length, min(fillable_length, _DEFAULT_LENGTH)))


def validate_batch(batch: Any, config: Config) -> Batch:
    """Returns `batch` as three arrays, with padding and each sequence's first token masked out."""
    if not isinstance(batch, tuple) or not 1 <= len(batch) <= len(Batch._fields):
        raise MoejaxError(
            "batch must be a tuple (tokens,), (tokens, mask) or (tokens, mask, segments), "
            f"got {batch!r:.80}"
        )
    tokens, mask, segments = Batch(*batch)
    tokens = config.validate_tokens(tokens, ndim=2)
    mask, _ = convert_token_array("mask", mask, tokens.shape, np.bool_)
    segments, _ = convert_token_array("segments", segments, tokens.shape, np.int32)
    has_context = (np.diff(segments, axis=1, prepend=0) == 0) & (segments != 0)
    return Batch(tokens, mask & has_context, segments)


def convert_token_array(
    name: str, value: Any, shape: tuple[int, ...], dtype: type
) -> tuple[Any, Any]:
    """Converts the `mask` or the `segments` of tokens with `shape` to `dtype`.

    Returns:
        The array, all ones if `value` is None, and whether the conversion kept every value. That
        can be false only under a trace, where values cannot be checked.

    Raises:
        MoejaxError: If the shape differs, or the conversion would change a value.
    """
    if value is None:
        return np.ones(shape, dtype), True
    is_traced = isinstance(value, jax.core.Tracer)
    try:
        array = value if is_traced else np.asarray(value)
    except ValueError:
        raise MoejaxError(f"{name} has rows of unequal lengths") from None
    if array.shape != shape:
        raise MoejaxError(
            f"{name} has shape {list(array.shape)}, but tokens has shape {list(shape)}"
        )
    if array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.number):
        raise MoejaxError(f"{name} must hold {_ACCEPTED_VALUES[name]}, not {array.dtype} values")
    with np.errstate(invalid="ignore"):  # NaN is reported below
        converted: np.ndarray | jax.Array = array.astype(dtype)
    is_exact = converted == array
    if not is_traced and not is_exact.all():
        index = np.argwhere(~is_exact)[0].tolist()
        raise MoejaxError(
            f"{name}{index} is {array[*index]}, and {name} must hold {_ACCEPTED_VALUES[name]}"
        )
    return converted, is_exact.all()


@functools.lru_cache(maxsize=4)
def _get_permutation(seed: int, epoch: int, row_count: int) -> np.ndarray:
    # Unlike a Generator, RandomState gives the same stream in every version of numpy.
    return np.random.RandomState([seed, epoch]).permutation(row_count)


def _split_example(example: Example, length: int) -> Iterator[Example]:
    """Yields chunks of at most `length` tokens.

    They overlap by one token, because a chunk's first token is only context.
    """
    token_count = len(example.tokens)
    if token_count > length and not example.splittable:
        raise MoejaxError(
            f"{example.source_location}: the conversation has {token_count} tokens, which exceeds "
            f"length={length} (--length). Conversations are not split; set length to at least "
            f"{token_count}"
        )
    for start in range(0, token_count - 1, length - 1):
        stop = start + length
        mask = np.r_[False, example.mask[start + 1 : stop]]
        yield Example(example.tokens[start:stop], mask, example.source_location)


def _pack_examples(examples: Sequence[Example], length: int) -> list[list[Example]]:
    """Packs `examples` into rows of `length` tokens, by best-fit decreasing bin packing."""
    rows: list[list[Example]] = []
    rows_by_free_count: dict[int, list[list[Example]]] = collections.defaultdict(list)
    free_counts: list[int] = []  # the keys of `rows_by_free_count` that have rows, sorted
    for example in sorted(examples, key=lambda example: -len(example.tokens)):
        index = bisect.bisect_left(free_counts, len(example.tokens))
        if index == len(free_counts):
            free_count = length
            row: list[Example] = []
            rows.append(row)
        else:
            free_count = free_counts[index]
            row = rows_by_free_count[free_count].pop()
            if not rows_by_free_count[free_count]:
                del free_counts[index]
        row.append(example)
        free_count -= len(example.tokens)
        if not rows_by_free_count[free_count]:
            bisect.insort(free_counts, free_count)
        rows_by_free_count[free_count].append(row)
    return rows
