"""Inkling's encoders. Neither has attention: each image patch or audio frame is encoded alone."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from moejax.errors import MoejaxError
from moejax.layers.context import ModelContext
from moejax.layers.encoder import Encoder, EncoderChunk, split_rows_into_chunks
from moejax.layers.linear import Embedding, Linear
from moejax.layers.mlp import gelu
from moejax.layers.norm import RmsNorm
from moejax.media.audio import compute_log_mel
from moejax.media.image import normalize_pixels, resize_image
from moejax.models.inkling.config import HOP_LENGTH, N_FFT, InklingConfig, VisionConfig
from moejax.utils.math import round_up
from moejax.utils.validation import validate_integer

MAX_VISION_STAGES = 16
# Bounds temporal_patch_size * patch_size, which then has at most one prime factor for each stage.
_MAX_PATCH_EXTENT = 1 << MAX_VISION_STAGES
_CHUNK_SIZE = 64  # patches or frames in each encoder call
_NORM_EPSILON = 1e-6


class AudioEncoder(Encoder):
    """Encodes a frame as the sum of one embedding for the quantized level of each mel bin."""

    def __init__(self, config: InklingConfig, context: ModelContext) -> None:
        audio_config = config.audio_config
        num_embeddings = audio_config.n_mel_bins * audio_config.mel_vocab_size
        self.encoder = Embedding(num_embeddings, config.hidden_size, context, axis=None)
        self.final_norm = RmsNorm(config.hidden_size, _NORM_EPSILON, context)
        self.placeholder = config.audio_token_id
        self.config = audio_config

    def preprocess_signal(self, signal: Float[np.ndarray, " samples"]) -> list[EncoderChunk]:
        """Returns the quantized log-mel frames of `signal`."""
        config = self.config
        rms = math.sqrt(np.mean(np.square(signal), dtype=np.float64))
        if 0 < rms < config.audio_rms_norm_floor:
            signal = signal * (config.audio_rms_norm_floor / rms)
        samples = np.pad(signal, (N_FFT - HOP_LENGTH, -len(signal) % HOP_LENGTH))
        log_mel = compute_log_mel(
            samples, N_FFT, HOP_LENGTH, config.n_mel_bins, power=1, min_magnitude=1e-5
        )
        mel_range = (config.dmel_min_value, config.dmel_max_value)
        levels = np.interp(log_mel, mel_range, (0, config.mel_vocab_size - 1))
        return split_rows_into_chunks(levels.round().astype(np.int32), _CHUNK_SIZE)

    def __call__(
        self, features: Int[Array, "frames num_mel_bins"], num_tokens: Int[Array, ""]
    ) -> Float[Array, "frames hidden_size"]:
        config = self.config
        bin_offsets = config.mel_vocab_size * jnp.arange(config.n_mel_bins, dtype=jnp.int32)
        return self.final_norm(self.encoder(features + bin_offsets).sum(axis=1))


class VisionScale(NamedTuple):
    """The receptive field and size of one vector, before or after a stage of the vision encoder.

    Attributes:
        num_frames: The number of frames that the vector covers.
        side_length: The height and width, in pixels, that it covers.
        num_channels: Its size.
    """

    num_frames: int
    side_length: int
    num_channels: int


class VisionEncoder(Encoder):
    """A hierarchical MLP. Each stage folds neighbors in time and space into channels, and projects.

    Attributes:
        fold_factors: For each stage, the factors by which it reduces time and each spatial axis.
    """

    def __init__(self, config: InklingConfig, context: ModelContext) -> None:
        scales = plan_vision_scales(config.vision_config)
        scales[-1] = scales[-1]._replace(num_channels=config.hidden_size)
        fold_factors = []
        linears = []
        for input_scale, output_scale in itertools.pairwise(scales):
            time_factor = output_scale.num_frames // input_scale.num_frames
            space_factor = output_scale.side_length // input_scale.side_length
            in_features = time_factor * space_factor**2 * input_scale.num_channels
            fold_factors.append((time_factor, space_factor))
            linears.append(
                Linear(in_features, output_scale.num_channels, (None, None), context, bias=False)
            )
        self.fold_factors = tuple(fold_factors)
        self.linears = nnx.List(linears)
        self.norms = nnx.List(
            RmsNorm(scale.num_channels, _NORM_EPSILON, context) for scale in scales[1:-1]
        )
        self.final_norm = RmsNorm(config.hidden_size, _NORM_EPSILON, context)
        self.placeholder = config.image_token_id
        self.config = config.vision_config

    def preprocess_signal(self, signal: UInt8[np.ndarray, "height width 3"]) -> list[EncoderChunk]:
        """Returns the patches of an image in row-major order, with -1 for padding pixels.

        As in the authors' code, an image whose width is a multiple of the patch size gets an extra
        column of patches that contain only padding.
        """
        pixels = _rescale_image(signal, self.config)
        height, width, _ = pixels.shape
        patch_size = self.config.patch_size
        padding = ((0, -height % patch_size), (0, patch_size - width % patch_size), (0, 0))
        padded = np.pad(pixels.astype(np.int16), padding, constant_values=-1)
        grid = padded.reshape(len(padded) // patch_size, patch_size, -1, patch_size, 3)
        patches = grid.swapaxes(1, 2).reshape(-1, patch_size, patch_size, 3)
        return split_rows_into_chunks(patches, _CHUNK_SIZE)

    def __call__(
        self, features: Int[Array, "patches patch_size patch_size 3"], num_tokens: Int[Array, ""]
    ) -> Float[Array, "patches hidden_size"]:
        pixels = normalize_pixels(features, self.config.image_mean, self.config.image_std)
        x = jnp.repeat(pixels[:, None], self.config.temporal_patch_size, axis=1)
        for stage, (time_factor, space_factor) in enumerate(self.fold_factors):
            if stage > 0:
                x = gelu(self.norms[stage - 1](x))
            x = self.linears[stage](_fold_patches_into_channels(x, time_factor, space_factor))
        return self.final_norm(x.reshape(len(x), -1))


def _rescale_image(
    pixels: UInt8[np.ndarray, "height width 3"], config: VisionConfig
) -> UInt8[np.ndarray, "new_height new_width 3"]:
    """Scales `pixels` by `config.rescale_image_frac`, if that is set."""
    ratio = config.rescale_image_frac
    if ratio is None:
        return pixels
    if max_long_edge := config.rescale_image_max_upscaled_long_edge:
        ratio = min(ratio, max(max_long_edge / max(pixels.shape[:2]), 1))
    height, width = (max(math.floor(length * ratio + 0.5), 1) for length in pixels.shape[:2])
    return resize_image(pixels, height, width, "LANCZOS")


def _fold_patches_into_channels(
    x: Float[Array, "patches frames side side channels"], time_factor: int, space_factor: int
) -> Float[Array, "patches new_frames new_side new_side new_channels"]:
    """Moves each block of `time_factor` frames and `space_factor` squared pixels into channels."""
    num_patches = len(x)
    num_frames = x.shape[1] // time_factor
    side = x.shape[2] // space_factor
    x = x.reshape(num_patches, num_frames, time_factor, side, space_factor, side, space_factor, -1)
    return x.transpose(0, 1, 3, 5, 2, 4, 6, 7).reshape(num_patches, num_frames, side, side, -1)


def plan_vision_scales(config: VisionConfig) -> list[VisionScale]:
    """Returns the scale of the vision encoder's input, and of each stage's output.

    A patch can be folded by one prime factor at a time, first in space and then in time. From
    those scales, this selects the ones that are closest to equal steps on a logarithmic axis.
    """
    num_frames = config.temporal_patch_size
    patch_size = config.patch_size
    validate_integer(
        "config: temporal_patch_size * patch_size",
        num_frames * patch_size,
        minimum=2,
        maximum=_MAX_PATCH_EXTENT,
    )
    candidates = [VisionScale(1, 1, 3)]
    for side_length in _list_prime_partial_products(patch_size):
        candidates.append(VisionScale(1, side_length, round_up(3 * side_length**2, 64)))
    for frame_count in _list_prime_partial_products(num_frames):
        num_channels = 64 * 3 * patch_size**2 * frame_count
        candidates.append(VisionScale(frame_count, patch_size, num_channels))
    if config.n_layers >= len(candidates):
        raise MoejaxError(
            f"config: vision_config has n_layers={config.n_layers}, but its patch can be folded in "
            f"at most {len(candidates) - 1} layers"
        )
    ideal_log_sizes = np.linspace(0, math.log(3 * num_frames * patch_size**2), config.n_layers + 1)

    def compute_deviation(scales: Sequence[VisionScale]) -> float:
        log_sizes = np.log([scale.num_frames * scale.side_length**2 for scale in scales])
        return np.abs(log_sizes - ideal_log_sizes).sum()

    best_scales = min(
        itertools.combinations(candidates, len(ideal_log_sizes)), key=compute_deviation
    )
    return [candidates[0], *best_scales[1:-1], candidates[-1]]


def _list_prime_partial_products(number: int) -> list[int]:
    """Returns the cumulative products of the prime factors of `number`, largest factor first."""
    if number == 1:
        return []
    smallest_factor = next(factor for factor in range(2, number + 1) if number % factor == 0)
    return [*_list_prime_partial_products(number // smallest_factor), number]
