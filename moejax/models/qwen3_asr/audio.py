"""Qwen3-ASR's audio encoder.

Log-mel frames are convolved in independent blocks of one second, and attention stays within a
window of several blocks.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from moejax.checkpoint.weight_map import WeightMap
from moejax.errors import MoejaxError
from moejax.layers.context import ModelContext
from moejax.layers.encoder import Convolution, Encoder, EncoderChunk, EncoderLayer
from moejax.layers.linear import Linear
from moejax.layers.mlp import Mlp, gelu
from moejax.layers.norm import LayerNorm
from moejax.media.audio import SAMPLE_RATE, compute_log_mel
from moejax.models.config_validation import SubConfig
from moejax.utils.math import ceil_div
from moejax.utils.validation import PositiveInt

_N_FFT = 400
_HOP_LENGTH = 160
_MIN_SAMPLES = SAMPLE_RATE // 2
_MAX_SECONDS = 1200  # the longest input that the authors' code passes to the model
_DOWNSAMPLING_FACTOR = 8  # three convolutions with stride 2
_NORM_EPSILON = 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class AudioConfig(SubConfig):
    """The config of Qwen3-ASR's audio encoder. The defaults are transformers'.

    Attributes:
        num_mel_bins: The number of mel bins in each frame.
        d_model: The encoder's hidden size.
        encoder_layers: The number of transformer layers.
        encoder_attention_heads: The number of attention heads.
        encoder_ffn_dim: The inner size of each MLP.
        downsample_hidden_size: The number of channels of the convolutions.
        n_window: Half the number of frames that are convolved together.
        n_window_infer: The number of frames that attend to each other.
    """

    supported_values = {"activation_function": ("gelu",)}
    key_aliases = {
        "encoder_layers": "num_hidden_layers",
        "d_model": "hidden_size",
        "encoder_attention_heads": "num_attention_heads",
        "encoder_ffn_dim": "intermediate_size",
    }

    num_mel_bins: PositiveInt = 128
    d_model: PositiveInt = 1024
    encoder_layers: PositiveInt = 24
    encoder_attention_heads: PositiveInt = 16
    encoder_ffn_dim: PositiveInt = 4096
    downsample_hidden_size: PositiveInt = 480
    n_window: PositiveInt = 50
    n_window_infer: PositiveInt = 800

    @property
    def supported_processor_values(self) -> dict[str, tuple]:
        """The keys of transformers' feature extractor, with the values that the encoder uses."""
        return {
            "feature_size": (self.num_mel_bins,),
            "n_window": (self.n_window,),
            "sampling_rate": (SAMPLE_RATE,),
            "n_fft": (_N_FFT,),
            "hop_length": (_HOP_LENGTH,),
            "min_length": (_MIN_SAMPLES,),
            "dither": (0,),
            "padding_value": (0,),
            "padding_side": ("right",),
        }


def build_encoder_weight_map(*, prefix: str, projector_fc1: str, projector_fc2: str) -> WeightMap:
    """Returns the encoder's weight names, which start with `prefix` except in the projector."""
    table = {
        "audio/conv2d1": f"{prefix}.conv2d1",
        "audio/conv2d2": f"{prefix}.conv2d2",
        "audio/conv2d3": f"{prefix}.conv2d3",
        "audio/conv_out": f"{prefix}.conv_out",
        "audio/ln_post": f"{prefix}.ln_post",
        "audio/projector/fc1": projector_fc1,
        "audio/projector/fc2": projector_fc2,
        "q_proj": "self_attn.q_proj",
        "k_proj": "self_attn.k_proj",
        "v_proj": "self_attn.v_proj",
        "o_proj": "self_attn.out_proj",
        "mlp/fc1": "fc1",
        "mlp/fc2": "fc2",
        "attention_norm": "self_attn_layer_norm",
        "mlp_norm": "final_layer_norm",
    }
    return WeightMap(table, layers=f"{prefix}.layers")


class AudioEncoder(Encoder):
    """Three strided convolutions, a transformer, and a projector to the decoder's hidden size."""

    def __init__(
        self, config: AudioConfig, output_size: int, context: ModelContext, *, placeholder: int
    ) -> None:
        if config.n_window_infer < 2 * config.n_window:
            raise MoejaxError(
                "config: n_window_infer must be at least twice n_window, got "
                f"{config.n_window_infer} and {config.n_window}"
            )
        hidden_size = config.d_model
        num_channels = config.downsample_hidden_size

        def build_convolution(in_channels: int) -> Convolution:
            return Convolution(
                in_channels, num_channels, context, kernel_size=3, stride=2, padding=1
            )

        def build_layer() -> EncoderLayer:
            num_heads = config.encoder_attention_heads
            return EncoderLayer(
                hidden_size, config.encoder_ffn_dim, num_heads, gelu, _NORM_EPSILON, context
            )

        self.conv2d1 = build_convolution(1)
        self.conv2d2 = build_convolution(num_channels)
        self.conv2d3 = build_convolution(num_channels)
        flattened_size = num_channels * _get_downsampled_length(config.num_mel_bins)
        self.conv_out = Linear(flattened_size, hidden_size, (None, None), context, bias=False)
        self.layers = nnx.List([build_layer() for _ in range(config.encoder_layers)])
        self.ln_post = LayerNorm(hidden_size, _NORM_EPSILON, context)
        self.projector = Mlp((hidden_size, hidden_size, output_size), gelu, context)
        self.config = config
        self.placeholder = placeholder

    def preprocess_signal(self, signal: Float[np.ndarray, " samples"]) -> list[EncoderChunk]:
        """Returns the log-mel features of `signal`, as one chunk for each attention window."""
        if len(signal) > _MAX_SECONDS * SAMPLE_RATE:
            raise MoejaxError(
                f"the audio lasts {len(signal) / SAMPLE_RATE:.1f} seconds, and Qwen3-ASR accepts "
                f"at most {_MAX_SECONDS}; split it at pauses and transcribe the parts as a batch"
            )
        num_mel_bins = self.config.num_mel_bins
        samples = np.pad(signal, (0, max(_MIN_SAMPLES - len(signal), 0)))
        samples = np.pad(samples, _N_FFT // 2, mode="reflect")
        log_mel = compute_log_mel(samples, _N_FFT, _HOP_LENGTH, num_mel_bins, power=2)[:-1]
        log_mel = (np.maximum(log_mel, log_mel.max() - 8) + 4) / 4

        frames_per_block = 2 * self.config.n_window
        frames_per_window = self.config.n_window_infer // frames_per_block * frames_per_block

        def build_chunk(frames: Float[np.ndarray, "frames num_mel_bins"]) -> EncoderChunk:
            num_full_blocks, num_remaining_frames = divmod(len(frames), frames_per_block)
            num_tokens = num_full_blocks * _get_downsampled_length(frames_per_block)
            num_tokens += _get_downsampled_length(num_remaining_frames)
            padded_frames = np.pad(frames, ((0, frames_per_window - len(frames)), (0, 0)))
            blocks = padded_frames.reshape(-1, frames_per_block, num_mel_bins).mT
            return EncoderChunk(blocks, num_tokens)

        return [
            build_chunk(log_mel[start : start + frames_per_window])
            for start in range(0, len(log_mel), frames_per_window)
        ]

    def __call__(
        self, features: Float[Array, "blocks num_mel_bins frames"], num_tokens: Int[Array, ""]
    ) -> Float[Array, "max_tokens output_size"]:
        num_blocks, _, frames_per_block = features.shape
        tokens_per_block = _get_downsampled_length(frames_per_block)
        block_mask = tokens_per_block * jnp.arange(num_blocks) < num_tokens
        x = features[..., None]
        for convolution in (self.conv2d1, self.conv2d2, self.conv2d3):
            x = gelu(convolution(x, block_mask))
        x = self.conv_out(x.transpose(0, 2, 3, 1).reshape(num_blocks, tokens_per_block, -1))
        hidden_size = x.shape[-1]
        x += _compute_sinusoidal_embeddings(tokens_per_block, hidden_size)
        x = x.reshape(1, -1, hidden_size)
        for layer in self.layers:
            x = layer(x, num_tokens)
        return self.projector(self.ln_post(x))[0]


def _get_downsampled_length(length: int) -> int:
    return ceil_div(length, _DOWNSAMPLING_FACTOR)


def _compute_sinusoidal_embeddings(
    seq_len: int, hidden_size: int
) -> Float[np.ndarray, "seq_len hidden_size"]:
    angles = np.arange(seq_len)[:, None] * np.geomspace(1, 1e-4, hidden_size // 2)
    return np.hstack([np.sin(angles), np.cos(angles)], dtype=np.float32)
