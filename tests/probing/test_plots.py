"""Visualizations of a trace."""

import html.parser

import numpy as np

import moejax
from moejax import plots
from moejax.loading.tokenizer import load_tokenizer
from tests.support.helpers import write_byte_tokenizer


def get_heatmap_values(figure):
    return figure.axes[0].images[0].get_array()


def parse_html(source):
    """Returns the set of tags in `source`, and its text."""
    tags = set()
    texts = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(source)
    return tags, "".join(texts)


def test_expert_load_shows_fraction_of_tokens(full_trace, tokens):
    expected = [
        [(topk_ids == expert).sum() / tokens.size for expert in range(8)]
        for topk_ids in full_trace.experts.values()
    ]
    figure = plots.expert_load(full_trace)
    np.testing.assert_allclose(get_heatmap_values(figure), expected, rtol=1e-6)


def test_sink_share_shows_mean_sink_probability(full_trace):
    expected = [1 - probs.sum(axis=-1).mean(axis=(0, 2)) for probs in full_trace.attention.values()]
    figure = plots.sink_share(full_trace)
    np.testing.assert_allclose(get_heatmap_values(figure), expected, atol=1e-5)


def test_logit_lens_labels_last_layer_with_predicted_tokens(model, full_trace):
    figure = plots.logit_lens(model, full_trace, row=1)
    labels = [text.get_text() for text in figure.axes[0].texts]
    assert labels[-10:] == [str(token_id) for token_id in full_trace.logits[1, -10:].argmax(-1)]


def test_plots_escape_markup_in_tokens(model, tmp_path):
    tokenizer = load_tokenizer(write_byte_tokenizer(tmp_path, ["<script>", '"><b>', "$\\x$"]))
    text = '<script>é&lt;"><b>$\\x$'
    trace = moejax.trace(model, [tokenizer.encode(text)])
    tags, rendered_text = parse_html(plots.tokens_by_expert(trace, 0, tokenizer)._repr_html_())
    assert tags == {"pre", "span"}
    assert rendered_text.endswith(text)

    figure = plots.logit_lens(model, trace, tokenizer)
    figure.savefig(tmp_path / "lens.png")  # raises if matplotlib parses \x as math
    assert figure.axes[0].get_xticklabels()[-1].get_text() == "$\\x$"
