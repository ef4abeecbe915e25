"""Incremental decoding."""

import random

from moejax.loading.tokenizer import load_tokenizer
from moejax.text.vocabulary import Detokenizer
from tests.support.helpers import write_byte_tokenizer


def test_detokenizer_matches_decoding_all_tokens(tmp_path):
    tokenizer = load_tokenizer(write_byte_tokenizer(tmp_path))
    text_tokens = tokenizer.encode("naïve 日本語 🙂 \N{REPLACEMENT CHARACTER}")
    generator = random.Random(0)
    random_sequences = [generator.choices(range(262), k=40) for _ in range(300)]
    for tokens in [text_tokens, text_tokens[:-1], *random_sequences]:
        detokenizer = Detokenizer(tokenizer.vocabulary)
        pieces = [*map(detokenizer.add_token, tokens), detokenizer.flush()]
        assert "".join(pieces) == tokenizer.decode(tokens)
