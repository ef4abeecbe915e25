"""Visualizations of a `Trace`. All but `tokens_by_expert` require matplotlib."""

import colorsys
import dataclasses
import html
from typing import Any

import numpy as np
lazy from matplotlib import pyplot, ticker

from moejax.errors import MoejaxError, require_extra
from moejax.files.paths import Source
from moejax.loading.tokenizer import resolve_tokenizer
from moejax.models.base import LanguageModel
from moejax.probing.trace import LayerArrays, Trace, compute_logit_lens
from moejax.text.tokenizer import Tokenizer
from moejax.text.vocabulary import Detokenizer
from moejax.utils.formatting import escape_control_characters

_HUE_STEP = 0.618034  # the golden ratio's conjugate, whose multiples are spread evenly modulo 1
_MAX_LABEL_LENGTH = 11
# A token may contain "$", which matplotlib would otherwise parse as math.
_LABEL_STYLE = {"parse_math": False, "usetex": False, "fontsize": 8}


@dataclasses.dataclass(frozen=True)
class Html:
    """An HTML fragment, which a notebook renders.

    Attributes:
        text: The HTML source.
    """

    text: str

    def _repr_html_(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Html({len(self.text)} characters)"


def expert_load(trace: Trace) -> Any:
    """Plots the fraction of tokens that are routed to each expert, in each layer.

    Args:
        trace: A trace with `router_logits` and `experts`.

    Returns:
        A matplotlib `Figure`.

    Raises:
        MoejaxError: If `trace` lacks those fields, or the `plots` extra is not installed.
    """
    num_experts = _list_layer_arrays(trace.router_logits)[0].shape[-1]
    topk_ids_by_layer = _list_layer_arrays(trace.experts)
    fractions = [
        np.bincount(topk_ids.ravel(), minlength=num_experts) / topk_ids[..., 0].size
        for topk_ids in topk_ids_by_layer
    ]
    top_k = topk_ids_by_layer[0].shape[-1]
    figure, _ = _draw_heatmap(
        np.array(fractions),
        list(trace.experts),
        title=f"Expert load ({top_k / num_experts:.2g} if uniform)",
        x_label="expert",
        color_label="fraction of tokens",
    )
    return figure


def sink_share(trace: Trace) -> Any:
    """Plots the mean softmax probability of the attention sink, for each head and layer.

    Args:
        trace: A trace with `sink_share`.

    Returns:
        A matplotlib `Figure`.

    Raises:
        MoejaxError: If `trace` lacks that field, or the `plots` extra is not installed.
    """
    means = [
        probabilities.mean(axis=(0, 2)) for probabilities in _list_layer_arrays(trace.sink_share)
    ]
    figure, _ = _draw_heatmap(
        np.array(means),
        list(trace.sink_share),
        title="Attention on the sink",
        x_label="head",
        color_label="mean probability",
        max_value=1,
    )
    return figure


def logit_lens(
    model: LanguageModel,
    trace: Trace,
    tokenizer: Tokenizer | Source | None = None,
    *,
    row: int = 0,
    positions: slice | int | list[int] = slice(-10, None),
) -> Any:
    """Plots the next token that each layer's residual stream predicts, with its probability.

    Args:
        model: The traced model, whose final norm and LM head are applied.
        trace: A trace with `residual`.
        tokenizer: A tokenizer or its source, for the labels. Without one, labels are token ids.
        row: Index of the sequence in the traced batch.
        positions: The token positions to show. The default is the last ten.

    Returns:
        A matplotlib `Figure`.

    Raises:
        MoejaxError: If `trace` lacks `residual`, `row` or `positions` is out of range, or the
            `plots` extra is not installed.
    """
    resolved_tokenizer = resolve_tokenizer(tokenizer)
    token_ids = _get_token_ids(trace, row)
    position_indices = _resolve_positions(positions, len(token_ids))
    predictions = [
        compute_logit_lens(model, residual[row, None][:, position_indices])
        for residual in _list_layer_arrays(trace.residual)
    ]
    predicted_ids = np.concatenate([layer_ids for layer_ids, _ in predictions])
    probabilities = np.concatenate([layer_probabilities for _, layer_probabilities in predictions])
    figure, axes = _draw_heatmap(
        probabilities,
        list(trace.residual),
        title="Logit lens",
        x_label="input token",
        color_label="probability",
        column_inches=0.85,
        max_value=1,
    )

    def format_label(token_id: int) -> str:
        text = resolved_tokenizer.decode([token_id]) if resolved_tokenizer else str(token_id)
        return escape_control_characters(text)[:_MAX_LABEL_LENGTH]

    input_labels = [format_label(token_id) for token_id in token_ids[position_indices]]
    axes.set_xticks(range(len(input_labels)), input_labels, **_LABEL_STYLE)
    for (layer, column), token_id in np.ndenumerate(predicted_ids):
        color = "white" if probabilities[layer, column] > 0.55 else "black"
        label = format_label(token_id)
        axes.text(column, layer, label, ha="center", va="center", color=color, **_LABEL_STYLE)
    return figure


def tokens_by_expert(
    trace: Trace, layer: int, tokenizer: Tokenizer | Source | None = None, *, row: int = 0
) -> Html:
    """Renders the text with each token colored by the expert that has its largest routing weight.

    A token's tooltip lists all of its experts and their weights.

    Args:
        trace: A trace with `experts` and `weights`.
        layer: The layer's index.
        tokenizer: A tokenizer or its source. Without one, token ids are shown.
        row: Index of the sequence in the traced batch.

    Returns:
        HTML that a notebook renders, in which the text is escaped.

    Raises:
        MoejaxError: If `trace` lacks those fields for `layer`, or `row` is out of range.
    """
    token_ids = _get_token_ids(trace, row).tolist()
    topk_ids = np.asarray(trace.experts[layer])[row]
    topk_weights = np.asarray(trace.weights[layer])[row]
    top_experts = np.take_along_axis(topk_ids, topk_weights.argmax(axis=1)[:, None], axis=1)[:, 0]
    texts = _decode_tokens(token_ids, resolve_tokenizer(tokenizer))
    tooltips = map(_format_routing, topk_ids, topk_weights, strict=True)
    legend = " ".join(_format_span(f" {expert} ", expert, "") for expert in np.unique(top_experts))
    body = "".join(map(_format_span, texts, top_experts, tooltips, strict=True))
    return Html(f'<pre style="white-space:pre-wrap">Layer {int(layer)}: {legend}\n\n{body}</pre>')


def _decode_tokens(token_ids: list[int], tokenizer: Tokenizer | None) -> list[str]:
    """Returns the text of each token. A character that spans several tokens goes to the last."""
    if tokenizer is None:
        return [f"{token_id} " for token_id in token_ids]
    detokenizer = Detokenizer(tokenizer.vocabulary)
    texts = [detokenizer.add_token(token_id) for token_id in token_ids]
    texts[-1] += detokenizer.flush()
    return texts


def _format_routing(experts: np.ndarray, weights: np.ndarray) -> str:
    pairs = zip(experts, weights, strict=True)
    return ", ".join(f"{expert}: {weight:.2f}" for expert, weight in pairs)


def _format_span(text: str, expert: int, tooltip: str) -> str:
    channels = colorsys.hls_to_rgb(expert * _HUE_STEP % 1, 0.8, 0.8)
    color = bytes(round(255 * channel) for channel in channels).hex()
    # A notebook would typeset the text between two dollar signs as math.
    escaped = html.escape(text).replace("$", "<span>$</span>")
    return f'<span style="background:#{color};color:#000" title="{tooltip}">{escaped}</span>'


def _list_layer_arrays(arrays: LayerArrays) -> list[np.ndarray]:
    """Returns each layer's array. If there are none, indexing layer 0 raises `MoejaxError`."""
    return [np.asarray(arrays[layer_index]) for layer_index in arrays or [0]]


def _get_token_ids(trace: Trace, row: int) -> np.ndarray:
    token_ids = np.asarray(trace.tokens)
    if not -len(token_ids) <= row < len(token_ids):
        raise MoejaxError(f"row={row} is out of range: the trace has {len(token_ids)} rows")
    return token_ids[row]


def _resolve_positions(positions: slice | int | list[int], seq_len: int) -> np.ndarray:
    try:
        indices = np.ravel(np.arange(seq_len)[positions])
    except IndexError:
        indices = np.zeros(0, int)
    if not indices.size:
        raise MoejaxError(
            f"positions={positions!r} is empty or out of range: the trace has {seq_len} tokens"
        )
    return indices


def _draw_heatmap(
    values: np.ndarray,
    layer_indices: list[int],
    *,
    title: str,
    x_label: str,
    color_label: str,
    column_inches: float = 0.16,
    max_value: float | None = None,
) -> tuple[Any, Any]:
    """Draws one row of `values` for each layer, bottom to top, and returns the figure and axes."""
    width_inches = max(5, 2 + column_inches * values.shape[1])
    height_inches = max(2.6, 1.2 + 0.22 * len(values))
    with require_extra("plots"):  # the first use of `pyplot` imports it
        figure, axes = pyplot.subplots(figsize=(width_inches, height_inches), layout="constrained")
    pyplot.close(figure)  # otherwise a notebook displays it twice
    image = axes.imshow(values, "Blues", aspect="auto", origin="lower", vmin=0, vmax=max_value)
    axes.set(title=title, xlabel=x_label, ylabel="layer")
    axes.set_yticks(range(len(layer_indices)), [str(index) for index in layer_indices])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    figure.colorbar(image, label=color_label)
    return figure, axes
