"""The vLLM plug-in's row cache, against a model of a KV cache whose blocks are shared, freed and used again."""

import numpy as np
import pytest

from dsparkd.vllm.row_cache import RowCache

BLOCK, BLOCKS, REQUESTS, LONGEST, ROW_BYTES = 4, 40, 3, 40, 8


def record(cache, request, table, positions, rows):
    kv_slots = np.array(table)[positions // BLOCK] * BLOCK + positions % BLOCK
    return cache.record(np.full(len(positions), request), positions, kv_slots, rows)


@pytest.mark.parametrize("pages", [1, 7, BLOCKS])
def test_a_request_gets_only_the_rows_of_its_own_blocks(pages):
    random, cache = (
        np.random.default_rng(pages),
        RowCache(pages * BLOCK * ROW_BYTES, ROW_BYTES, BLOCK, REQUESTS, LONGEST),
    )
    tables, rows, found, missed = [[] for _ in range(REQUESTS)], [np.empty((0, ROW_BYTES), np.uint8)] * REQUESTS, 0, 0
    for _ in range(1000):
        request, donor = random.integers(REQUESTS, size=2)
        shared = int(random.integers(len(rows[donor]) // BLOCK + 1))
        hit, length = shared * BLOCK, int(random.integers(shared * BLOCK + 1, max(LONGEST, shared * BLOCK + 2)))
        free = random.permutation(sorted(set(range(BLOCKS)).difference(*tables))).tolist()
        table = [*tables[donor][:shared], *free][: -(-length // BLOCK)]
        fresh = random.integers(256, size=(length - hit, ROW_BYTES), dtype=np.uint8)
        tables[request], rows[request] = table, np.concatenate([rows[donor][:hit], fresh])

        cache.add_request(request, table, hit)
        assert record(cache, request, table, np.arange(hit, length), fresh)
        got = cache.rows_before(request, 0, hit)
        assert np.array_equal(got, rows[request][hit - len(got) : hit])
        found, missed = found + len(got), missed + hit - len(got)
    assert (missed == 0) == (pages == BLOCKS) and (found > 0 or pages == 1)


def test_a_hit_inside_a_block_does_not_get_the_rows_of_that_blocks_last_owner():
    cache, rows = RowCache(1 << 10, ROW_BYTES, BLOCK, 1, LONGEST), np.ones((BLOCK, ROW_BYTES), np.uint8)
    cache.add_request(0, [5], 0)
    record(cache, 0, [5], np.arange(BLOCK), rows)
    cache.add_request(0, [5], 2)
    assert len(cache.rows_before(0, 0, 2)) == 0


def test_kv_slots_outside_the_requests_blocks_are_refused():
    cache = RowCache(1 << 10, ROW_BYTES, BLOCK, 1, LONGEST)
    cache.add_request(0, [5], 0)
    assert not record(cache, 0, [6], np.arange(2), np.ones((2, ROW_BYTES), np.uint8))
