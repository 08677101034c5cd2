"""Data shuffling: the order in which training visits a text's windows, computed in constant memory."""

from functools import lru_cache

import numpy as np

from gptlet.hashing import hashed

PAGE = 4096  # windows whose places are worked out at once


def shuffle(places: np.ndarray, count: int, key: int) -> np.ndarray:
    """Look up `places` in a random permutation of range(count), without storing the permutation.

    A Feistel network permutes all numbers of 2 * `half` bits. Those that land past `count` are
    sent through it again until they land inside (cycle walking).
    """
    half = (count.bit_length() + 1) // 2
    result, outside = places.astype(np.uint64), np.ones(len(places), dtype=bool)
    while outside.any():
        left, right = result[outside] >> half, result[outside] & (2**half - 1)
        for round_ in range(6):
            mixed = (right + hashed(key, round_)) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ mixed >> (64 - half)
        result[outside] = left << half | right
        outside = result >= count
    return result.astype(np.int64)


@lru_cache(maxsize=4)
def _page(token_count: int, context: int, seed: int, epoch: int, page: int) -> np.ndarray:
    """The start positions of up to PAGE windows, in the order of this epoch."""
    count = -(-token_count // context)
    places = np.arange(page * PAGE, min((page + 1) * PAGE, count))
    shift = hashed("shift", seed, epoch) % context  # so that each epoch cuts the text elsewhere
    return shuffle(places, count, hashed("order", seed, epoch)) * context + shift


def window_starts(token_count: int, context: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """Where each window of this step's batch starts. An epoch visits every window once, in a shuffled order."""
    count = -(-token_count // context)
    starts: list[int] = []
    while len(starts) < batch_size:
        epoch, place = divmod(step * batch_size + len(starts), count)
        page, at = divmod(place, PAGE)
        starts += _page(token_count, context, seed, epoch, page)[at : at + batch_size - len(starts)].tolist()
    return np.array(starts)
