"""The public interface of generation."""

import dataclasses
import secrets
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple, Self

import jax

from moejax.errors import MoejaxError
from moejax.files.paths import Source
from moejax.generation.cache_size import CacheSize, CacheSizer
from moejax.generation.config import EngineConfig, SchedulerConfig
from moejax.generation.engine_core import EngineCore, RequestGroup
from moejax.generation.inputs import (
    InputProcessor,
    MediaSources,
    Prompt,
    assign_media_to_prompts,
    is_conversation,
    needs_tokenizer,
    to_prompt_list,
)
from moejax.generation.outputs import Completion, Piece, Statistics
from moejax.generation.programs import Feature, StepPrograms
from moejax.generation.sampling_params import SamplingParams, build_sampling_params
from moejax.generation.speculative import (
    DecodeCosts,
    DraftSource,
    SpeculationPolicy,
    build_proposer,
    is_draft_checkpoint,
    validate_draft,
)
from moejax.generation.step import StaticModelSpec
from moejax.generation.token_buckets import TokenBuckets
from moejax.loading.load import LoadOptions, load_model
from moejax.loading.model_checkpoint import ModelCheckpoint
from moejax.loading.tokenizer import read_tokenizer, resolve_tokenizer
from moejax.media.reader import MODALITIES
from moejax.models.base import LanguageModel, validate_model
from moejax.parallel import distributed
from moejax.parallel.compilation import enable_compilation_cache
from moejax.parallel.devices import warn_if_accelerator_unused
from moejax.text.conversation import Messages
from moejax.text.tokenizer import Tokenizer
from moejax.utils import memory
from moejax.utils.validation import validate_names

_ENGINE_OPTIONS = tuple(field.name for field in dataclasses.fields(EngineConfig))
_LOAD_OPTIONS = tuple(field.name for field in dataclasses.fields(LoadOptions))
# The token buckets of one decode row and of a short conversation are compiled during a restore,
# if the weights are large enough for the restore to outlast that.
_EARLY_TOKEN_COUNTS = (1, 128)
_MIN_BYTES_FOR_EARLY_COMPILATION = 2 * 10**9


class _CachedCore(NamedTuple):
    """An engine core, with the static key and the weights for which its cache is valid."""

    core: EngineCore
    key: tuple
    weight_refs: list[weakref.ref]


class Engine:
    """Generates from a model's current weights, with continuous batching and a prefix cache.

    Calls from any number of threads share its steps.

    Args:
        model: A model from `moejax.load` or `moejax.random_model`.
        tokenizer: A `Tokenizer`, a `tokenizer.json`, or a directory, bucket URL or Hub id that has
            one. Without it, prompts and results are token ids only.
        draft: The source of draft tokens for speculative decoding: "lookup" for n-gram matches in
            the sequence, "mtp" for the model's multi-token-prediction layers, a DFlash checkpoint,
            or a function that takes the token ids so far and returns a continuation.
        batch_size: Maximum number of sequences that run concurrently. The default is 16 on a CPU,
            and 256 on an accelerator.
        chunk_size: Maximum number of prompt tokens in one step. The default is 512 on a CPU, and
            2,048 on an accelerator.
        context: Maximum sequence length in tokens, including the output. The default is the
            model's.
        min_slots: Minimum number of sequences in the KV cache, from 1 to `batch_size`. Later
            prompts reuse their prefixes.
        cache_tokens: The fixed capacity of the KV cache in tokens, which also limits `context`, or
            "max" for as many as free memory allows. By default, the cache grows when a call needs
            more.

    Attributes:
        model: The model. Each call uses the weights that it has when the call is made.
        tokenizer: The tokenizer, or None.
        statistics: The token counts and timings of the latest call.
        count_active_experts: Whether `statistics` counts the experts that each step selects. It is
            false by default, because it costs one more transfer in each step.

    Raises:
        MoejaxError: If an option is invalid, or the tokenizer or draft model cannot be loaded.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer | Source | None = None,
        *,
        draft: DraftSource = None,
        batch_size: int | None = None,
        chunk_size: int | None = None,
        context: int | None = None,
        min_slots: int = 1,
        cache_tokens: int | Literal["max"] | None = None,
    ) -> None:
        validate_model(model, allow_abstract=True)
        config = EngineConfig(
            batch_size=batch_size,
            chunk_size=chunk_size,
            context=context,
            min_slots=min_slots,
            cache_tokens=cache_tokens,
        )
        config.resolve_context(model.config.max_position_embeddings)
        layout = model.context.mesh_layout
        enable_compilation_cache()
        self.batch_size = config.get_batch_size(layout)
        self.chunk_size = config.get_chunk_size(layout)
        self.context = config.context
        self.min_slots = config.min_slots
        self.cache_tokens = config.cache_tokens
        self.model = model
        self.tokenizer = resolve_tokenizer(tokenizer, model.config)
        self.draft = build_proposer(draft, model)
        self.statistics = Statistics()
        self.count_active_experts = False
        self._missing_tokenizer_hint = "pass tokenizer= to Engine"
        self._lock = threading.Lock()
        self._cached_core: _CachedCore | None = None
        if cache_tokens == "max":
            self.cache_tokens = self._estimate_max_cache_tokens()
        self._build_scheduler_config()  # which validates the limits together

    @property
    def max_model_len(self) -> int:
        """The maximum sequence length, given `context`, the model and `cache_tokens`."""
        return self._build_scheduler_config().context

    @classmethod
    def load(
        cls, source: Source, *, tokenizer: Tokenizer | Source | None = None, **options: Any
    ) -> Self:
        """Loads a model and its tokenizer, and returns an engine for them.

        Args:
            source: A checkpoint directory, file, bucket URL or Hub id.
            tokenizer: A tokenizer to use instead of the checkpoint's.
            **options: The keywords of `Engine` (`draft`, `batch_size`, `chunk_size`, `context`,
                `min_slots`, `cache_tokens`) and of `moejax.load` (`mesh`, `dtype`, `quantize`,
                `kernels`, `config`, `layers`, `adapter`, `progress`).

        Returns:
            The engine. If the checkpoint has no usable tokenizer, it accepts only token ids.

        Raises:
            MoejaxError: If the checkpoint cannot be loaded, or an option is invalid. Options are
                validated before any weight is read.
        """
        option_names = ["tokenizer", "draft", *_ENGINE_OPTIONS, "config", "quantize"]
        validate_names("option", options, [*option_names, *_LOAD_OPTIONS])
        load_options = LoadOptions(**_select_options(options, _LOAD_OPTIONS))
        warn_if_accelerator_unused()
        with distributed.propagate_errors(load_options.mesh):
            checkpoint = ModelCheckpoint(source, options.get("config"), options.get("quantize"))
            config = EngineConfig(**_select_options(options, _ENGINE_OPTIONS))
            tokenizer = resolve_tokenizer(tokenizer)
        tokenizer_error = None
        try:
            tokenizer = tokenizer or read_tokenizer(checkpoint)
        except MoejaxError as error:  # token ids still work, and a text prompt reports this
            tokenizer_error = str(error)
        engine = cls.from_checkpoint(
            checkpoint, load_options, tokenizer, draft=options.get("draft"), config=config
        )
        if tokenizer_error:
            engine._missing_tokenizer_hint = tokenizer_error
        return engine

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: ModelCheckpoint,
        load_options: LoadOptions,
        tokenizer: Tokenizer | None = None,
        *,
        draft: DraftSource = None,
        config: EngineConfig | None = None,
    ) -> Self:
        """Loads the model of an opened checkpoint, and returns an engine for it.

        Args:
            checkpoint: The opened checkpoint.
            load_options: How to load the model.
            tokenizer: The tokenizer, or None for an engine that accepts only token ids.
            draft: The source of draft tokens, as for `Engine`.
            config: The engine's size limits. None uses the defaults.

        Returns:
            The engine.

        Raises:
            MoejaxError: If the model cannot be loaded, or, before any weight is read, if `draft`
                or `config` does not match it.
        """
        config = config or EngineConfig()
        with distributed.propagate_errors(load_options.mesh):
            config.resolve_context(checkpoint.config.max_position_embeddings)
            validate_draft(draft, checkpoint, load_options.layers)
        options = dataclasses.asdict(config)
        if is_draft_checkpoint(draft):  # whose layers are part of every step
            return cls(load_model(checkpoint, load_options), tokenizer, draft=draft, **options)

        with ThreadPoolExecutor(max_workers=1) as executor:
            engines = []

            def create_engine(abstract_model: LanguageModel) -> None:
                engine = cls(abstract_model, tokenizer, draft=draft, **options)
                engine._start_early_compilation(executor)
                engines.append(engine)

            load_model(checkpoint, load_options, before_restore=create_engine)
        return engines[0]

    def generate(self, prompts: Sequence[Prompt] | Prompt, **settings: Any) -> list[Completion]:
        """Generates a completion of each prompt.

        Args:
            prompts: One prompt or a list of them. Text and token ids are continued as they are,
                and a list of messages is rendered in the chat format.
            **settings: The keywords below. The first five may also be lists, with one value for
                each prompt.
            max_tokens: Maximum number of new tokens. The default is 256.
            temperature: The sampling temperature. The default, 0, is greedy.
            top_k: Samples only from this many of the most likely tokens. It is off by default.
            top_p: Samples only from the most likely tokens with this total probability, after
                `top_k`. The default is 1.
            seed: The seed for sampling. The default is random.
            n: Number of completions of each prompt. The default is 1.
            stop: A string, or a list of strings, that ends the answer and is excluded from `text`.
            stop_tokens: Token ids that end the answer, in addition to the model's.
            ignore_eos: Whether to continue past the model's own stop tokens. The default is false.
            logprobs: If set, returns each new token's log-probability, with those of this many of
                the most likely tokens, from 0 to 20.
            prompt_logprobs: The same for the prompt, from its second token on.
            json_schema: A JSON schema to which the answer is constrained.
            tools: For messages, the functions that the model may call, in OpenAI's format.
            tool_choice: For messages, "auto" (the default), "none", "required" or one function.
            reasoning_effort: For messages, "none", "low", "medium" or "high".
            image: A path, a file's bytes or an array, which every prompt gets. With one prompt, a
                list has several files. With several prompts, it has one entry for each: a file, a
                list of files, or None.
            audio: Audio files, in the same forms as `image`.

        Returns:
            The `n` completions of the first prompt, followed by those of each other prompt.

        Raises:
            MoejaxError: If a prompt or a setting is invalid, the KV cache does not fit in memory,
                or the logits are not finite.
        """
        group = self.prepare_request(prompts, **settings)
        num_completions = len(group.prompt_token_ids) * settings.get("n", 1)
        pieces_by_index: list[list[Piece]] = [[] for _ in range(num_completions)]
        for piece in group:
            pieces_by_index[piece.index].append(piece)
        return [Completion.from_pieces(pieces) for pieces in pieces_by_index]

    def chat(self, messages: Messages, **settings: Any) -> Completion:
        """Generates the assistant's reply to a conversation.

        Args:
            messages: A list of `{"role": ..., "content": ...}`.
            **settings: The settings of `generate`, except that `n` must be 1.

        Returns:
            The reply. Its `message` can be appended to `messages`.

        Raises:
            MoejaxError: If `messages` is not a conversation, or for the reasons that `generate`
                gives.
        """
        if not is_conversation(messages):
            raise MoejaxError(
                'messages must be a list such as [{"role": "user", "content": "Hello"}], '
                f"got {messages!r:.80}"
            )
        if settings.get("n", 1) != 1:
            raise MoejaxError(
                f"chat returns one reply, but n={settings['n']!r}: "
                "for several, use generate([messages], n=...)"
            )
        return self.generate([messages], **settings)[0]

    def stream(self, prompts: Sequence[Prompt] | Prompt, **settings: Any) -> Iterator[Piece]:
        """Generates like `generate`, and yields each token as it is produced.

        Args:
            prompts: One prompt or a list of them, as for `generate`.
            **settings: The settings of `generate`.

        Returns:
            An iterator over the pieces of all completions. Reading it runs the steps, and dropping
            it cancels the call.

        Raises:
            MoejaxError: At once if a prompt or a setting is invalid, and during iteration for the
                other reasons that `generate` gives.
        """
        return iter(self.prepare_request(prompts, **settings))

    def clear(self) -> None:
        """Frees the KV cache and every cached prefix, once the running calls have finished."""
        self._cached_core = None

    def prepare_request(self, prompts: Sequence[Prompt] | Prompt, **settings: Any) -> RequestGroup:
        """Validates and tokenizes a call, for a caller that runs the steps itself.

        Args:
            prompts: One prompt or a list of them, as for `generate`.
            **settings: The settings of `generate`.

        Returns:
            The call's requests, which have not been started.

        Raises:
            MoejaxError: If a prompt or a setting is invalid.
        """
        validate_model(self.model)
        prompt_list = to_prompt_list(prompts)
        media_sources = assign_media_to_prompts(settings, len(prompt_list))
        settings = {name: value for name, value in settings.items() if name not in MODALITIES}
        sampling_params = build_sampling_params(settings, len(prompt_list))
        return self._build_request_group(prompt_list, media_sources, sampling_params, settings)

    def prepare_batch(
        self, prompts: Sequence[Prompt], settings: Sequence[SamplingParams]
    ) -> RequestGroup:
        """Validates and tokenizes a call in which each prompt has its own settings.

        Args:
            prompts: The prompts.
            settings: The settings of each prompt, which must all have the same `n`.

        Returns:
            The call's requests, which have not been started.

        Raises:
            MoejaxError: If a prompt or a setting is invalid.
        """
        validate_model(self.model)
        # A list of distinct seeds makes each prompt's samples independent of its duplicates.
        random_seed = distributed.broadcast_object(secrets.randbits(64), self.model.mesh)
        sampling_params = [
            dataclasses.replace(params, seed=random_seed + index) if params.seed is None else params
            for index, params in enumerate(settings)
        ]
        seeds = [params.seed for params in sampling_params]
        shared_options = {"seed": seeds, "settings": sampling_params}
        media_sources = assign_media_to_prompts({}, len(prompts))
        return self._build_request_group(prompts, media_sources, sampling_params, shared_options)

    def warm_up(self, *, progress: bool = False) -> None:
        """Allocates the KV cache, and compiles every step in parallel.

        With `cache_tokens`, no later call compiles anything but an image or audio encoder.
        Otherwise a call that grows the cache compiles every step again.

        Args:
            progress: Whether to show a progress bar on standard error.

        Raises:
            MoejaxError: If a call is running, or the KV cache does not fit in memory.
        """
        validate_model(self.model)
        core, weights = self._get_core(self._build_scheduler_config())
        core.warm_up(weights, progress=progress)

    def _build_scheduler_config(self) -> SchedulerConfig:
        """Returns the current size limits, which a caller may have assigned as attributes."""
        config = EngineConfig(**{name: getattr(self, name) for name in _ENGINE_OPTIONS})
        return config.build_scheduler_config(
            self.model.context.mesh_layout,
            self.model.config.max_position_embeddings,
            self.draft.max_draft_tokens if self.draft else 0,
        )

    def _estimate_max_cache_tokens(self) -> int:
        """Returns the capacity of the largest useful cache within its share of free memory."""
        config = self._build_scheduler_config()
        max_size = CacheSize(config.max_slots, config.max_slots * config.context)
        model_spec, _ = self._flatten_model()
        sizer = CacheSizer(model_spec, config._replace(cache_tokens=max_size.num_tokens))
        weight_bytes = memory.get_required_bytes(self.model) if self.model.is_abstract else 0
        size = sizer.limit_to_memory(
            max_size, CacheSize(), min_tokens=self.context or 0, reserved_bytes=weight_bytes
        )
        return max(config.dp_size * size.num_tokens, 2)

    def _start_early_compilation(self, executor: ThreadPoolExecutor) -> None:
        """Compiles the likeliest first steps on `executor`, from the abstract model."""
        model_spec, abstract_weights = self._flatten_model()
        if memory.count_bytes(abstract_weights) < _MIN_BYTES_FOR_EARLY_COMPILATION:
            return
        config = self._build_scheduler_config()
        initial_size = CacheSizer(model_spec, config).round_size(1, 0)
        programs = StepPrograms(model_spec, config, initial_size)
        get_bucket = TokenBuckets(config.token_budget).get_smallest_bucket
        buckets = frozenset(map(get_bucket, _EARLY_TOKEN_COUNTS))
        # An error is raised again by the call that needs the program.
        executor.submit(programs.compile_programs, abstract_weights, buckets, Feature(0))

    def _build_request_group(
        self,
        prompts: Sequence[Prompt],
        media_sources: Sequence[MediaSources],
        sampling_params: Sequence[SamplingParams],
        shared_options: dict[str, Any],
    ) -> RequestGroup:
        """Builds the sequences. `shared_options` has values that must be equal in all processes."""
        model = self.model
        inspects_text = any(
            params.stop or params.json_schema is not None for params in sampling_params
        )
        if self.tokenizer is None and (inspects_text or any(map(needs_tokenizer, prompts))):
            raise MoejaxError(f"text needs a tokenizer: {self._missing_tokenizer_hint}")
        patches = (patch for layer in model.model.layers for patch in layer.patches)
        if any(len(patch.values[...]) > 1 for patch in patches):
            raise MoejaxError(
                "in generation a patch applies to every prompt, so it must have one row"
            )

        config = self._build_scheduler_config()
        engine_options = config._asdict() | {
            "draft": type(self.draft).__name__,
            "count_active_experts": self.count_active_experts,
        }
        processor = InputProcessor(
            model, self.tokenizer, config.context, count_active_experts=self.count_active_experts
        )
        prompt_token_ids, sequences, output_queue = processor.build_sequences(
            prompts, media_sources, sampling_params, shared_options | engine_options
        )
        self.statistics = output_queue.statistics
        core, weights = self._get_core(config)
        return RequestGroup(core, weights, prompt_token_ids, sequences, output_queue)

    def _flatten_model(self) -> tuple[StaticModelSpec, list[jax.Array]]:
        draft_model = self.draft.network if self.draft else None
        return StaticModelSpec.flatten_modules(self.model, draft_model)

    def _get_core(self, config: SchedulerConfig) -> tuple[EngineCore, list[jax.Array]]:
        """Returns the core for the model's current weights, and those weights.

        New weights get a new core, so no cached prefix is stale. Running calls keep their core.
        """
        model_spec, weights = self._flatten_model()
        proposer = self.draft
        key = (model_spec, config, proposer)
        with self._lock:
            cached = self._cached_core
            if (
                cached
                and cached.key == key
                and all(map(_is_same_weight, cached.weight_refs, weights, strict=True))
            ):
                return cached.core, weights
            speculation = None
            if proposer:
                costs = DecodeCosts.from_model(self.model, proposer.network)
                speculation = SpeculationPolicy(proposer, costs)
            core = EngineCore(model_spec, config, speculation)
            self._cached_core = _CachedCore(core, key, list(map(weakref.ref, weights)))
            return core, weights


def _select_options(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _is_same_weight(weight_ref: weakref.ref, weight: Any) -> bool:
    """Returns whether `weight` is the referenced object, and cannot have been changed in place."""
    is_immutable = isinstance(weight, jax.Array) and not isinstance(weight, jax.Ref)
    return is_immutable and weight_ref() is weight
