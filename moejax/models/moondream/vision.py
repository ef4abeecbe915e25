"""moondream2's vision encoder: SigLIP on one square crop, then a projector."""

import dataclasses

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt8

from moejax.checkpoint.weight_map import WeightMap
from moejax.layers.context import ModelContext
from moejax.layers.encoder import Convolution, Encoder, EncoderChunk, EncoderLayer
from moejax.layers.mlp import Mlp, quick_gelu, tanh_gelu
from moejax.layers.norm import LayerNorm
from moejax.media.image import normalize_pixels, resize_image
from moejax.models.config_validation import SubConfig, parse_channel_values
from moejax.utils.validation import PositiveFloat, PositiveInt

_ACTIVATIONS = {"gelu_pytorch_tanh": tanh_gelu, "quick_gelu": quick_gelu, "silu": jax.nn.silu}
_GGUF_NAMES = {
    "vision/patches": "v.patch_embd",
    "vision/positions": "v.position_embd.weight",
    "vision/norm": "v.post_ln",
    "vision/projector/fc1": "mm.0",
    "vision/projector/fc2": "mm.2",
    "attention_norm": "ln1",
    "mlp_norm": "ln2",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_out",
}
# The authors' file names the first MLP projection "ffn_down", and other files name it "ffn_up".
# If the shapes match both, the authors' names are used.
VISION_WEIGHT_MAPS = {
    "gguf": WeightMap(_GGUF_NAMES | {"mlp/fc1": "ffn_down", "mlp/fc2": "ffn_up"}, layers="v.blk"),
    "gguf-up-first": WeightMap(
        _GGUF_NAMES | {"mlp/fc1": "ffn_up", "mlp/fc2": "ffn_down"}, layers="v.blk"
    ),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VisionConfig(SubConfig):
    """The config of the vision encoder. The defaults are moondream2's.

    Attributes:
        hidden_act: The activation of the layers' MLPs. The projector always uses tanh GELU.
        image_size: The height and width, in pixels, to which an image is resized.
        patch_size: The height and width of a patch, in pixels.
        hidden_size: The encoder's hidden size.
        intermediate_size: The inner size of each layer's MLP.
        num_hidden_layers: The number of transformer layers.
        num_attention_heads: The number of attention heads.
        projector_size: The inner size of the projector.
        layer_norm_eps: The epsilon of the norms.
        image_mean: The mean of each color channel, on a scale of 0 to 1.
        image_std: The standard deviation of each color channel, on that scale.
    """

    supported_values = {"hidden_act": tuple(_ACTIVATIONS)}

    hidden_act: str = "gelu_pytorch_tanh"
    image_size: PositiveInt = 378
    patch_size: PositiveInt = 14
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_hidden_layers: PositiveInt = 27
    num_attention_heads: PositiveInt = 16
    projector_size: PositiveInt = 8192
    layer_norm_eps: PositiveFloat = 1e-6
    image_mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    image_std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        for name in ("image_mean", "image_std"):
            object.__setattr__(self, name, parse_channel_values(name, getattr(self, name)))


class VisionEncoder(Encoder):
    """A SigLIP vision transformer, and a projector to the decoder's hidden size."""

    def __init__(
        self,
        config: VisionConfig,
        output_size: int,
        context: ModelContext,
        *,
        placeholder: int,
        bos_token_id: int,
    ) -> None:
        hidden_size = config.hidden_size
        patch_size = config.patch_size

        def build_layer() -> EncoderLayer:
            return EncoderLayer(
                hidden_size,
                config.intermediate_size,
                config.num_attention_heads,
                _ACTIVATIONS[config.hidden_act],
                config.layer_norm_eps,
                context,
            )

        self.num_patches = (config.image_size // patch_size) ** 2
        self.patches = Convolution(
            3, hidden_size, context, kernel_size=patch_size, stride=patch_size, padding=0
        )
        self.positions = context.create_param(
            (1, self.num_patches, hidden_size), (None, None, None)
        )
        self.layers = nnx.List([build_layer() for _ in range(config.num_hidden_layers)])
        self.norm = LayerNorm(hidden_size, config.layer_norm_eps, context)
        self.projector = Mlp((hidden_size, config.projector_size, output_size), tanh_gelu, context)
        self.config = config
        self.placeholder = placeholder
        self.bos_token_id = bos_token_id

    def preprocess_signal(self, signal: UInt8[np.ndarray, "height width 3"]) -> list[EncoderChunk]:
        image_size = self.config.image_size
        pixels = resize_image(signal, image_size, image_size, "BICUBIC")
        return [EncoderChunk(pixels, self.num_patches)]

    def __call__(
        self, features: UInt8[Array, "image_size image_size 3"], num_tokens: Int[Array, ""]
    ) -> Float[Array, "num_patches output_size"]:
        pixels = normalize_pixels(features, self.config.image_mean, self.config.image_std)
        x = self.patches(pixels[None]).reshape(1, self.num_patches, -1) + self.positions[...]
        for layer in self.layers:
            x = layer(x, num_tokens)
        return self.projector(self.norm(x))[0]
