"""Run-length encoding of the foreground bitmap, and the connected components of its runs.

Positions are indices into the flattened image, whose rows are `pitch` apart and end in background pixels. Run n covers
the indices from `runs[n, 0]` up to, but excluding, `runs[n, 1]`.
"""

import numpy as np

from seedline.models.arrays import Array
from seedline.models.jit import BLOCK_SIZE, count_trailing_zeros, jit, jit_no_refcount, to_int64

_WORD_BITS = 64
_ONE = np.uint64(1)
_TOP_BIT_SHIFT = np.uint64(_WORD_BITS - 1)


def compute_row_pitch(width: int) -> int:
    """Return the row pitch for `width` pixels: whole bitmap words, with padding for a loop to finish its block."""
    return (width + BLOCK_SIZE) // _WORD_BITS * _WORD_BITS + _WORD_BITS


@jit
def encode_runs(bitmap: Array, edge_buffer: Array) -> Array:
    """Return the runs of set bits in row-major order, as a view of `edge_buffer`. Isolated bits may be dropped."""
    count = 0
    carry = np.uint64(0)
    for index, word in enumerate(_remove_isolated_bits(bitmap.reshape(-1).view(np.uint64), bitmap.shape[1] // 8)):
        transitions = word ^ (word << _ONE | carry)
        carry = word >> _TOP_BIT_SHIFT
        while transitions:
            edge_buffer[np.uintp(count)] = _WORD_BITS * index + to_int64(count_trailing_zeros(transitions))
            count += 1
            transitions &= transitions - _ONE
    return edge_buffer[:count].reshape(-1, 2)


@jit
def _remove_isolated_bits(words: Array, words_per_row: int) -> Array:
    """Return a copy of `words` without the bits that have no 4-neighbor. A noisy camera produces thousands of them."""
    result = words.copy()
    # Slices that are offset so that one index addresses a word and its four neighbors.
    above = words
    before = words[words_per_row - 1 :]
    center = words[words_per_row:]
    after = words[words_per_row + 1 :]
    below = words[2 * words_per_row :]
    output = result[words_per_row:]
    for index in range(len(below)):
        left = center[index] << _ONE | before[index] >> _TOP_BIT_SHIFT
        right = center[index] >> _ONE | after[index] << _TOP_BIT_SHIFT
        output[index] = center[index] & (above[index] | left | right | below[index])
    return result


@jit
def link_runs(runs: Array, pitch: int) -> Array:
    """Return, for each run, the index of the first run that could touch it from above, and from below."""
    links = np.empty_like(runs)
    above = 0
    below = 0
    for run in range(len(runs)):
        while runs[np.uintp(above), 1] <= runs[run, 0] - pitch:
            above += 1
        while below < len(runs) and runs[np.uintp(below), 1] <= runs[run, 0] + pitch:
            below += 1
        links[run, 0] = above
        links[run, 1] = below
    return links


@jit_no_refcount
def collect_component(runs: Array, links: Array, pitch: int, first_run: int, visited: Array, members: Array) -> int:
    """List the runs that are connected to `first_run` in `members`, mark them `visited`, and return their count."""
    members[0] = first_run
    visited[first_run] = True
    count = 1
    expanded_count = 0
    while expanded_count < count:  # breadth-first search, with `members` as the queue
        run = np.uintp(members[np.uintp(expanded_count)])
        for side in range(2):  # above, then below
            other = to_int64(links[run, side])
            end = runs[run, 1] + (pitch if side else -pitch)
            while other < len(runs) and runs[np.uintp(other), 0] < end:
                if not visited[np.uintp(other)]:
                    members[np.uintp(count)] = other
                    visited[np.uintp(other)] = True
                    count += 1
                other += 1
        expanded_count += 1
    return count
