"""The base class of every model family."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from moejax.checkpoint.weight_map import WeightMap
from moejax.errors import MoejaxError
from moejax.layers.attention import Attention
from moejax.layers.context import ModelContext
from moejax.layers.decoder import Decoder, DecoderOutput, MultimodalEmbeddings
from moejax.layers.encoder import Encoder
from moejax.layers.kv_cache import PaddedSequences
from moejax.layers.linear import Embedding, Linear
from moejax.media.reader import MODALITIES
from moejax.models import display, multimodal
from moejax.models.config import Config
from moejax.models.draft import DraftNetwork
from moejax.parallel import distributed
from moejax.utils.math import get_bucket_length

# Pairs of a layer index and the names of the hook points to record in that layer.
CapturePoints = tuple[tuple[int, tuple[str, ...]], ...]

NON_FINITE_LOGITS_MESSAGE = (
    "the logits are not finite: the weights contain NaN, infinity or values that overflow"
)


@dataclasses.dataclass(frozen=True)
class CheckpointMetadata:
    """The contents of a model's checkpoint other than weights, which `save` writes again.

    Attributes:
        auxiliary_files: The contents of small files, such as the tokenizer's, by file name.
        hf_config: The contents of `config.json`. Equality ignores it, because the model's own
            `config` determines the computation.
        source: The absolute path, URL or Hub id of the checkpoint.
    """

    auxiliary_files: Mapping[str, bytes] = dataclasses.field(hash=False)
    hf_config: Mapping[str, Any] = dataclasses.field(compare=False)
    source: str | None = dataclasses.field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"CheckpointMetadata({', '.join(self.auxiliary_files)})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OutputHead:
    """Maps final hidden states to logits.

    It is a pytree of the head's weights only, so a function that is jitted over it does not
    recompile when another part of the model changes.

    Attributes:
        projection: The LM head, or the embedding if the two are tied.
        logit_scale: The multiplier of the logits.
        num_logits: The number of outputs to keep. The others are vocabulary padding.
    """

    projection: Linear | Embedding
    logit_scale: float = dataclasses.field(metadata={"static": True})
    num_logits: int = dataclasses.field(metadata={"static": True})

    def __call__(
        self,
        hidden_states: Float[Array, "*tokens hidden_size"],
        token_mask: Bool[Array, " *tokens"] | None = None,
    ) -> Float[Array, "*tokens vocab_size"]:
        if isinstance(self.projection, Embedding):
            logits = self.projection.attend(hidden_states, token_mask)
        else:
            logits = self.projection(hidden_states, token_mask)
        return self.logit_scale * logits[..., : self.num_logits]


class LanguageModel(nnx.Module):
    """A decoder-only language model, with optional image and audio encoders.

    `load`, `random_model` and `abstract_model` return an instance of a family's subclass. It is a
    Flax NNX module and a pytree, and the attribute path of each parameter is its name in
    tensorstore and Orbax checkpoints. Its `repr` lists shapes, dtypes, shardings and sizes.

    Attributes:
        config: The family's `Config`.
        model: The decoder, with `embed_tokens`, `layers` and `norm`.
        lm_head: The output projection, or None if it is tied to the embedding.
        vision: The image encoder, or None.
        audio: The audio encoder, or None.
        mtp: The multi-token prediction layers, or None.
        logit_scale: The multiplier of the logits.
        packing_error: The relative quantization error of the weights that `quantize=` quantized
            during the load, or None if it quantized none.
        context: The mesh layout, dtype and kernel selection that the layers use.
        checkpoint_metadata: The auxiliary files and `config.json` that the model was loaded with,
            or None.
    """

    config_class: ClassVar[type[Config]]
    # The weight names in each library. Every family has "transformers", and "mlx", which fuses no
    # weights.
    weight_maps: ClassVar[Mapping[str, WeightMap]]
    # For PEFT: substrings of module paths that differ in a model that transformers has loaded.
    peft_module_renames: ClassVar[Mapping[str, str]] = {}
    # For PEFT: whether that model interleaves the gate and up outputs of its experts.
    interleaves_gate_up: ClassVar[bool] = False
    # Whether transformers reads this family's experts as MXFP4 blocks and scales.
    has_mxfp4_blocks: ClassVar[bool] = False
    # The name of the family's built-in chat format and vocabulary, which need no checkpoint.
    text_format: ClassVar[str | None] = None

    def __init__(
        self,
        config: Config,
        context: ModelContext,
        decoder: Decoder,
        *,
        logit_scale: float = 1.0,
        has_head_bias: bool = False,
        vision: Encoder | None = None,
        audio: Encoder | None = None,
        mtp: DraftNetwork | None = None,
    ) -> None:
        self.model = decoder
        self.vision = vision
        self.audio = audio
        self.mtp = mtp
        lm_head = None
        if not config.tie_word_embeddings:
            axes = (None, "vocabulary")
            lm_head = Linear(
                config.hidden_size, config.vocab_size, axes, context, bias=has_head_bias
            )
        self.lm_head = lm_head
        self.config = config
        self.context = context
        self.logit_scale = logit_scale
        self.packing_error: float | None = None
        self.checkpoint_metadata: CheckpointMetadata | None = None

    def __repr__(self) -> str:
        return display.format_model(self)

    __str__ = __repr__

    @property
    def mesh(self) -> Mesh:
        """The device mesh over which the parameters are sharded."""
        return self.context.mesh_layout.mesh

    @property
    def is_abstract(self) -> bool:
        """Whether the parameters have shapes and shardings, but no values."""
        return isinstance(self.model.norm.kernel.get_value(), jax.ShapeDtypeStruct)

    @property
    def encoders(self) -> dict[str, Encoder]:
        """The encoders that the model has, by modality: `"image"` and `"audio"`."""
        encoders = zip(MODALITIES, (self.vision, self.audio), strict=True)
        return {modality: encoder for modality, encoder in encoders if encoder}

    @property
    def output_head(self) -> OutputHead:
        """The function from final hidden states to logits, as a pytree of its own weights."""
        projection = self.model.embed_tokens if self.lm_head is None else self.lm_head
        return OutputHead(projection, self.logit_scale, self.config.num_logits)

    def __call__(
        self, tokens: Int[ArrayLike, "batch seq_len"], *, image: Any = None, audio: Any = None
    ) -> Float[Array, "batch seq_len vocab_size"]:
        """Computes the logits at every position, without a KV cache.

        Args:
            tokens: Token ids. Pad rows of unequal length on the right. They must contain one
                placeholder token for each embedding of `image` and `audio`.
            image: An image or a list of images: a path, a file's bytes, a Pillow image or a
                `uint8[height, width, 3]` array.
            audio: An audio input or a list of them: a path, a file's bytes or mono samples at
                16 kHz.

        Returns:
            The float32 logits.

        Raises:
            MoejaxError: If `tokens`, `image` or `audio` is invalid for this model, the model is
                abstract, or a logit is not finite.
        """
        multimodal_inputs = [
            multimodal.load_input(self.encoders, modality, source)
            for modality, sources in zip(MODALITIES, (image, audio), strict=True)
            for source in multimodal.to_source_list(sources)
        ]
        logits, _ = self.compute_logits_and_intermediates(tokens, (), multimodal_inputs)
        return logits

    def compute_logits_and_intermediates(
        self,
        tokens: Int[ArrayLike, "batch seq_len"],
        capture_points: CapturePoints,
        multimodal_inputs: Sequence[multimodal.MultimodalInput] = (),
    ) -> tuple[Float[Array, "batch seq_len vocab_size"], list[dict[str, Array]]]:
        """Computes the logits at every position, and records activations.

        Args:
            tokens: Token ids, as for `__call__`.
            capture_points: Pairs of a layer index and the names of the hook points to record.
            multimodal_inputs: The preprocessed inputs whose embeddings replace placeholder tokens.

        Returns:
            The logits, and for each layer its recorded activations by hook point. The sequence
            axis of the activations is padded to a bucket length.

        Raises:
            MoejaxError: In the same cases as `__call__`.
        """
        validate_model(self)
        token_ids = self.config.validate_tokens(tokens, ndim=2)
        digests = [multimodal_input.digest for multimodal_input in multimodal_inputs]
        distributed.assert_equal_across_processes(self.mesh, tokens=token_ids, media=digests)

        # The decoder is compiled once for each bucket length, and only the head for each seq_len.
        seq_len = token_ids.shape[1]
        padding = ((0, 0), (0, get_bucket_length(seq_len) - seq_len))
        array_module = jnp if isinstance(token_ids, jax.core.Tracer) else np
        padded_ids = array_module.pad(token_ids, padding)

        with self.context.mesh_layout.use_mesh():
            embeddings = None
            if multimodal_inputs:
                embeddings = multimodal.compute_embeddings(
                    self.encoders, padded_ids, multimodal_inputs
                )
            output = _run_decoder(self, padded_ids, embeddings, seq_len, capture_points)
            logits, is_finite = _compute_unpadded_logits(self, output.hidden_states, seq_len)
        if not isinstance(is_finite, jax.core.Tracer) and not is_finite:
            raise MoejaxError(NON_FINITE_LOGITS_MESSAGE)
        return logits, output.intermediates

    def compute_logits(
        self,
        hidden_states: Float[Array, "*tokens hidden_size"],
        token_mask: Bool[Array, " *tokens"] | None = None,
    ) -> Float[Array, "*tokens vocab_size"]:
        """Applies the LM head.

        Args:
            hidden_states: The decoder's output, after its final norm.
            token_mask: False for padding tokens, whose logits are not computed.

        Returns:
            The float32 logits, with `config.num_logits` entries for each token.
        """
        return self.output_head(hidden_states, token_mask)


def validate_model(model: Any, *, allow_abstract: bool = False) -> None:
    """Raises `MoejaxError` unless `model` is a `LanguageModel` with weights, or may lack them."""
    if not isinstance(model, LanguageModel):
        raise MoejaxError(
            f"expected a model, as moejax.load returns, but model has type {type(model).__name__}"
        )
    if model.is_abstract and not allow_abstract:
        raise MoejaxError("an abstract model has no weights: use moejax.load or random_model")


@functools.lru_cache(maxsize=32)
def remove_load_metadata(model_structure: Any) -> Any:
    """Returns the pytree structure of a model without the metadata that loading adds.

    A step that was compiled for the abstract model then also serves the loaded one.
    """
    model = model_structure.unflatten([0] * model_structure.num_leaves)
    model.checkpoint_metadata = None
    model.packing_error = None
    return jax.tree.structure(model)


def build_attention(config: Config, context: ModelContext, **overrides: Any) -> Attention:
    """Returns the attention layer that `config` describes.

    Args:
        config: Provides the head counts, RoPE and bias. The scale is `head_dim ** -0.5`.
        context: The model's context.
        **overrides: Keyword arguments of `Attention` that replace or add to those.
    """
    defaults: dict[str, Any] = {
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "rope": config.rope,
        "scale": config.head_dim**-0.5,
        "bias": config.attention_bias,
    }
    return Attention(config.hidden_size, context, **defaults | overrides)


def is_decoder_param(path: str) -> bool:
    """Returns whether `path` is in the decoder or LM head, and not an encoder or draft network."""
    return path.startswith(("model/", "lm_head/"))


@jax.jit(static_argnames="capture_points")
def _run_decoder(
    model: LanguageModel,
    token_ids: Int[Array, "batch padded_len"],
    embeddings: MultimodalEmbeddings | None,
    seq_len: Int[Array, ""],
    capture_points: CapturePoints,
) -> DecoderOutput:
    metadata = PaddedSequences(jnp.full(len(token_ids), seq_len))
    return model.model(token_ids, metadata, multimodal=embeddings, capture=dict(capture_points))


@jax.jit(static_argnames="seq_len")
def _compute_unpadded_logits(
    model: LanguageModel, hidden_states: Float[Array, "batch padded_len hidden_size"], seq_len: int
) -> tuple[Float[Array, "batch seq_len vocab_size"], Bool[Array, ""]]:
    """Returns the logits of the first `seq_len` positions, and whether all of them are finite."""
    logits = model.compute_logits(hidden_states[:, :seq_len])
    return logits, jnp.isfinite(logits).all()
