"""Cache groups, the specs of cache arrays, and the addresses of a step's tokens."""

import numpy as np
import pytest

import moejax
from moejax.layers.kv_cache import AttentionMetadata, CacheGroup, build_abstract_cache


def test_attention_layers_declare_pages_that_fill_128_lanes():
    model = moejax.abstract_model(moejax.GptOssConfig(num_hidden_layers=2), mesh="data=1")
    specs = model.model.get_cache_spec()
    assert [spec.group for spec in specs] == [CacheGroup(128, 64), CacheGroup(0, 64)]
    arrays = build_abstract_cache(specs, {CacheGroup(128, 64): 3, CacheGroup(0, 64): 7})
    assert [array.shape for array in arrays] == [(3, 8, 64, 128), (7, 8, 64, 128)]


@pytest.mark.parametrize("window", [2, 4, 5, 9])
@pytest.mark.parametrize("num_new_tokens", [1, 4, 6])
def test_window_page_count_is_the_maximum_over_all_positions(window, num_new_tokens):
    group = CacheGroup(window, page_size=4)
    page_counts = [
        len({position // 4 for position in range(start - window + 1, start + num_new_tokens)})
        for start in range(20, 24)
    ]
    assert group.count_window_pages(num_new_tokens) == max(page_counts)


def test_addresses_count_from_first_page_of_window():
    group = CacheGroup(window=3, page_size=4)
    metadata = AttentionMetadata.from_rows(
        query_starts=np.array([[0, 1, 0]]),
        query_lens=np.array([[1, 3, 0]]),
        context_lens=np.array([[10, 3, 0]]),
        block_tables={group: np.array([[[7, 0], [5, 2], [0, 0]]])},
        num_tokens=5,
    )
    assert metadata.get_token_mask(5).tolist() == [[True, True, True, True, False]]
    assert metadata.get_positions(5)[0, :4].tolist() == [10, 3, 4, 5]
    addresses = metadata.get_addresses(group)
    assert addresses.q_offset[0, :2].tolist() == [2, 3]
    assert addresses.key_indices[0, :4].tolist() == [2, 3, 4, 5]
