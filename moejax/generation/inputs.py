"""Validates a call's prompts and converts them to sequences, before any step runs."""

import collections
import secrets
import zlib
from array import array
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jax
import numpy as np

from moejax.errors import MoejaxError, PromptTooLongError
from moejax.generation.outputs import OutputProcessor, OutputQueue
from moejax.generation.sampling_params import CHAT_SETTINGS, SamplingParams, is_sequence_value
from moejax.generation.sequence import Request, SequenceState, list_media_hashes
from moejax.media.reader import MODALITIES
from moejax.models import multimodal
from moejax.models.base import LanguageModel
from moejax.models.multimodal import MultimodalInput, PlaceholderRange
from moejax.parallel import distributed
from moejax.text.chat import OutputParser
from moejax.text.conversation import Conversation, Messages
from moejax.text.grammar.constraint import Constraint
from moejax.text.grammar.rules import build_json_rule
from moejax.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | np.ndarray | jax.Array | Messages
# The modality and the source (a path, bytes or an array) of each of a prompt's files.
type MediaSources = list[tuple[str, Any]]


class ProcessedInputs(NamedTuple):
    """The token ids of each prompt, the sequences to run, and the queue for their outputs."""

    prompt_token_ids: list[list[int]]
    sequences: list[SequenceState]
    output_queue: OutputQueue


class _EncodedPrompt(NamedTuple):
    token_ids: list[int]
    placeholder_ranges: list[PlaceholderRange]
    conversation: Conversation | None
    constraint: Constraint | None


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def needs_tokenizer(prompt: Any) -> bool:
    return isinstance(prompt, str) or is_conversation(prompt)


def to_prompt_list(prompts: Any) -> list[Prompt]:
    """Returns `prompts` as a list, which has one entry if it is a single prompt."""
    if needs_tokenizer(prompts):
        return [prompts]
    if isinstance(prompts, Mapping | bytes) or not np.iterable(prompts):
        raise MoejaxError(f"expected a prompt or a list of prompts, got {prompts!r:.100}")
    entries = list(np.asarray(prompts) if hasattr(prompts, "shape") else prompts)
    return [entries] if entries and isinstance(entries[0], Integral) else entries


def assign_media_to_prompts(settings: Mapping[str, Any], num_prompts: int) -> list[MediaSources]:
    """Returns each prompt's files from the `image` and `audio` settings.

    With several prompts, a list has one entry for each. Any other value applies to every prompt.
    """
    media_sources: list[MediaSources] = [[] for _ in range(num_prompts)]
    for modality in MODALITIES:
        entries = [settings.get(modality)] * num_prompts
        if num_prompts > 1 and type(settings.get(modality)) in (list, tuple):
            entries = settings[modality]
        if len(entries) != num_prompts:
            raise MoejaxError(f"{modality} has {len(entries)} entries for {num_prompts} prompts")
        for sources, entry in zip(media_sources, entries, strict=True):
            sources += [(modality, source) for source in multimodal.to_source_list(entry)]
    return media_sources


class InputProcessor:
    """Converts prompts to sequences. It decodes each file and compiles each grammar only once.

    Args:
        model: The model, which may be abstract.
        tokenizer: The tokenizer, or None if all prompts are token ids.
        max_model_len: The maximum length of a sequence, including its output.
        count_active_experts: Whether the statistics include the active experts.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer | None,
        max_model_len: int,
        *,
        count_active_experts: bool = False,
    ) -> None:
        self._mesh = model.mesh
        self._config = model.config
        self._encoders = model.encoders
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._count_active_experts = count_active_experts
        # By modality and id(source). An entry keeps its source alive, so that the id stays unique.
        self._media_cache: dict[tuple[str, int], tuple[Any, MultimodalInput]] = {}
        self._constraints_by_grammar: dict[str, Constraint] = {}

    def build_sequences(
        self,
        prompts: Sequence[Prompt],
        media_sources: Sequence[MediaSources],
        sampling_params: Sequence[SamplingParams],
        shared_options: Mapping[str, Any],
    ) -> ProcessedInputs:
        """Builds `n` sequences for each prompt, which are the same in every process of the mesh.

        Args:
            prompts: The prompts.
            media_sources: The files of each prompt.
            sampling_params: The settings of each prompt.
            shared_options: The values that must be equal in all processes. If its "seed" is a
                list, a prompt's samples do not depend on its duplicates.
        """
        with distributed.propagate_errors(self._mesh):
            encoded_prompts = list(
                map(self._encode_prompt, prompts, media_sources, sampling_params, strict=True)
            )
            random_seed, prompt_token_ids = self._synchronize_prompts(
                prompts, encoded_prompts, shared_options
            )

        # A prompt's samples depend on no other prompt, except that duplicates with one seed differ.
        has_per_prompt_seeds = is_sequence_value(shared_options.get("seed"))
        sample_counts: collections.Counter[int] = collections.Counter()
        output_queue = OutputQueue()
        sequences = []
        for prompt_index, params in enumerate(sampling_params):
            prompt = encoded_prompts[prompt_index]
            token_ids = prompt_token_ids[prompt_index]
            max_tokens = min(params.max_tokens, self._max_model_len - len(token_ids))
            if not max_tokens and params.prompt_logprobs is None:
                continue
            prompt_hash = zlib.crc32(array("i", token_ids))
            seed = int(random_seed if params.seed is None else params.seed)
            if has_per_prompt_seeds:
                sample_counts[prompt_hash] = 0
            for sample_index in range(params.n):
                sample_counts[prompt_hash] += 1
                request = Request(
                    sampling_params=params,
                    max_new_tokens=max(max_tokens, 1),  # scoring a prompt also samples a token
                    seed=(prompt_hash, sample_counts[prompt_hash], seed),
                    output_processor=self._build_output_processor(
                        prompt_index * params.n + sample_index, prompt, params, max_tokens
                    ),
                    output_queue=output_queue,
                    constraint=prompt.constraint.copy() if prompt.constraint else None,
                    placeholder_ranges=prompt.placeholder_ranges,
                    count_active_experts=self._count_active_experts,
                )
                sequences.append(SequenceState(token_ids, request))
        output_queue.num_unfinished = len(sequences)
        return ProcessedInputs(prompt_token_ids, sequences, output_queue)

    def _synchronize_prompts(
        self,
        prompts: Sequence[Prompt],
        encoded_prompts: Sequence[_EncodedPrompt],
        shared_options: Mapping[str, Any],
    ) -> tuple[int, list[list[int]]]:
        """Checks that all processes have the same call. Returns a shared seed and token ids.

        A chat format may include the date or the time, so conversations are compared as messages,
        and the first process's rendering is used.
        """
        distributed.assert_equal_across_processes(
            self._mesh,
            prompts=[
                prompt if encoded.conversation else encoded.token_ids
                for prompt, encoded in zip(prompts, encoded_prompts, strict=True)
            ],
            attachments=[
                list_media_hashes(encoded.placeholder_ranges) for encoded in encoded_prompts
            ],
            **shared_options,
        )
        prompt_token_ids = [encoded.token_ids for encoded in encoded_prompts]
        return distributed.broadcast_object((secrets.randbits(64), prompt_token_ids), self._mesh)

    def _encode_prompt(
        self, prompt: Prompt, media_sources: MediaSources, params: SamplingParams
    ) -> _EncodedPrompt:
        conversation = _parse_conversation(prompt, params)
        content: Prompt | Conversation = prompt
        if conversation:
            content = (
                conversation.with_attachments(media_sources) if media_sources else conversation
            )
            media_sources = content.attachments
        multimodal_inputs = self._load_media(media_sources)
        token_ids = self._validate_token_ids(self._tokenize_prompt(content))
        placeholder_ranges: list[PlaceholderRange] = []
        if multimodal_inputs:
            expanded_ids, placeholder_ranges = multimodal.expand_placeholders(
                self._encoders, token_ids, multimodal_inputs
            )
            token_ids = self._validate_token_ids(expanded_ids)
        constraint = self._build_constraint(conversation, params)
        return _EncodedPrompt(token_ids, placeholder_ranges, conversation, constraint)

    def _load_media(self, media_sources: MediaSources) -> list[MultimodalInput]:
        multimodal_inputs = []
        num_embeddings = 0
        for modality, source in media_sources:
            key = (modality, id(source))
            if key not in self._media_cache:
                multimodal_input = multimodal.load_input(self._encoders, modality, source)
                self._media_cache[key] = (source, multimodal_input)
            _, multimodal_input = self._media_cache[key]
            multimodal_inputs.append(multimodal_input)
            num_embeddings += multimodal_input.num_embeddings
            if num_embeddings > self._max_model_len:  # before the remaining files take any memory
                raise PromptTooLongError(
                    "the prompt's images and audio exceed the context length of "
                    f"{self._max_model_len} tokens"
                )
        return multimodal_inputs

    def _tokenize_prompt(self, prompt: Prompt | Conversation) -> Any:
        """Returns the token ids of text or a conversation, and any other prompt unchanged."""
        if not isinstance(prompt, str | Conversation):
            return prompt
        if self._tokenizer is None:
            raise MoejaxError("text needs a tokenizer")
        return self._tokenizer.encode(prompt)

    def _validate_token_ids(self, prompt: Any) -> list[int]:
        """Returns `prompt` as a list of token ids, if at least one more fits in the context."""
        token_ids = self._config.validate_tokens(prompt, ndim=1, allow_any_length=True)
        limit = self._max_model_len
        owner = "model" if limit == self._config.max_position_embeddings else "engine"
        if len(token_ids) == limit:
            raise PromptTooLongError(
                f"the prompt fills the {owner}'s context length of {limit} tokens, "
                "so no token can be generated"
            )
        if len(token_ids) > limit:
            raise PromptTooLongError(
                f"the prompt has {len(token_ids)} tokens, which exceeds the {owner}'s context "
                f"length of {limit}"
            )
        return token_ids.tolist()

    def _build_constraint(
        self, conversation: Conversation | None, params: SamplingParams
    ) -> Constraint | None:
        """Returns the prompt's grammar matcher, which each of its sequences must copy."""
        tokenizer = self._tokenizer
        has_schema = params.json_schema is not None
        is_constrained = conversation.is_constrained if conversation else has_schema
        if tokenizer is None or not is_constrained:
            return None
        if params.ignore_eos:
            raise MoejaxError(
                "ignore_eos must be False with json_schema, a required call or a strict tool, "
                "because only a stop token can follow the complete reply"
            )
        if conversation:
            grammar = tokenizer.require_chat_format().build_grammar(conversation)
        else:
            grammar = f"start: {build_json_rule(params.json_schema)}"
        if grammar not in self._constraints_by_grammar:
            stop_tokens = self._get_eos_token_ids(conversation) or frozenset(params.stop_tokens)
            self._constraints_by_grammar[grammar] = Constraint.from_grammar(
                grammar, tokenizer.vocabulary, self._config.num_logits, stop_tokens
            )
        return self._constraints_by_grammar[grammar]

    def _get_eos_token_ids(self, conversation: Conversation | None) -> frozenset[int]:
        """Returns the stop tokens of the model and, for a conversation, of its chat format."""
        token_ids = self._config.stop_tokens
        if self._tokenizer:
            token_ids = token_ids or frozenset(self._tokenizer.eos_token_ids)
            if conversation:
                token_ids |= self._tokenizer.require_chat_format().stop_tokens
        return frozenset(token for token in token_ids if token < self._config.num_logits)

    def _build_output_processor(
        self, index: int, prompt: _EncodedPrompt, params: SamplingParams, max_tokens: int
    ) -> OutputProcessor:
        parser = None
        if self._tokenizer and prompt.conversation:
            parser = self._tokenizer.require_chat_format().create_parser(prompt.conversation)
        elif self._tokenizer:
            parser = OutputParser(self._tokenizer.vocabulary)
        stop_tokens = set(params.stop_tokens)
        if not params.ignore_eos:
            stop_tokens |= self._get_eos_token_ids(prompt.conversation)
        return OutputProcessor(index, parser, max_tokens, stop_tokens, params.stop)


def _parse_conversation(prompt: Any, params: SamplingParams) -> Conversation | None:
    """Returns the conversation if `prompt` is messages. Other prompts take no chat settings."""
    chat_settings = {name: getattr(params, name) for name in CHAT_SETTINGS}
    if is_conversation(prompt):
        return Conversation.from_messages(prompt, json_schema=params.json_schema, **chat_settings)
    for name, value in chat_settings.items():
        if value:
            raise MoejaxError(f"{name} is part of the chat format, so the prompt must be messages")
    return None
