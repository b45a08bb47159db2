"""Groups equal ids on all threads, for the kernels that want to visit each table row or cluster once.

It is a radix sort. Each thread first sorts slices of the entries into buckets, by the low bits of their ids. It then
takes whole buckets, which fit in its cache, and sorts them by the other bits.
"""

import numpy as np
import torch

from topk_train.kernels.jit import claim, helper, join, team_kernel

ID_SHIFT = 32  # A key holds an entry's id above this bit, and the entry's index below it.
ENTRY_MASK = 2**ID_SHIFT - 1
ENTRIES_PER_BUCKET = 4096
MAX_BUCKET_BITS = 8
MAX_DIGIT_BITS = 12  # So many counters stay in the first-level cache.


@helper()
def _sort_by_digit(
    keys: np.ndarray, out: np.ndarray, begin: int, end: int, shift: int, ends: np.ndarray, digits: int
) -> None:
    """Sort keys[begin:end] into out[begin:end], stably, by the digit at bit `shift`. `ends` gets each digit's end."""
    for digit in range(digits):
        ends[digit] = 0
    for at in range(np.uint64(begin), np.uint64(end)):  # Unsigned indices spare numba's test for negative ones.
        ends[np.uint64((keys[at] >> shift) & (digits - 1))] += 1
    for digit in range(digits):
        ends[digit], begin = begin, begin + ends[digit]
    for at in range(np.uint64(ends[0]), np.uint64(end)):
        place = np.uint64((keys[at] >> shift) & (digits - 1))
        out[np.uint64(ends[place])] = keys[at]
        ends[place] += 1


@team_kernel()
def _fill_buckets(team: np.ndarray, ids: np.ndarray, spare: np.ndarray, keys: np.ndarray, bounds: np.ndarray) -> None:
    """Sort each slice's keys by bucket, without padding. A slice's bucket b ends up at bounds[slice, b : b + 2]."""
    if join(team) < 0:
        return
    slices, buckets = len(bounds), bounds.shape[1] - 1
    part = claim(team)
    while part < slices:
        begin = end = len(ids) * part // slices
        for entry in range(begin, len(ids) * (part + 1) // slices):
            spare[end] = (ids[entry] << ID_SHIFT) | entry
            end += ids[entry] >= 0
        bounds[part, 0] = begin
        _sort_by_digit(spare, keys, begin, end, ID_SHIFT, bounds[part, 1:], buckets)
        part = claim(team)


@team_kernel()
def _sort_buckets(
    team: np.ndarray,
    sliced: np.ndarray,
    bounds: np.ndarray,
    starts: np.ndarray,
    keys: np.ndarray,
    spare: np.ndarray,
    counters: np.ndarray,
    shifts: np.ndarray,
) -> None:
    """Collect each bucket in `keys`, and sort it by the digit at each of `shifts`, swapping `keys` and `spare`."""
    worker = join(team)
    if worker < 0:
        return
    bucket = claim(team)
    while bucket < len(starts):
        end = starts[bucket]
        for part in range(len(bounds)):
            for at in range(bounds[part, bucket], bounds[part, bucket + 1]):
                keys[end] = sliced[at]
                end += 1
        source, target = keys, spare
        for shift in shifts:
            _sort_by_digit(source, target, starts[bucket], end, shift, counters[worker], counters.shape[1])
            source, target = target, source
        bucket = claim(team)


def group_entries(ids: np.ndarray, id_count: int) -> np.ndarray:
    """Return the key id << ID_SHIFT | index of every entry whose id is not negative, with equal ids side by side.

    The entries of one id keep their order. `id_count` is above every id.

    >>> keys = group_entries(np.array([5, -1, 2, 5]), id_count=6)
    >>> (keys >> ID_SHIFT).tolist(), (keys & ENTRY_MASK).tolist()
    ([2, 5, 5], [2, 0, 3])
    """
    bucket_bits = min(MAX_BUCKET_BITS, (len(ids) // ENTRIES_PER_BUCKET).bit_length())
    threads = torch.get_num_threads() if bucket_bits else 1
    bounds = np.empty((4 * threads, 2**bucket_bits + 1), np.int64)
    keys, spare, sliced = (np.empty(len(ids), np.int64) for _ in range(3))
    _fill_buckets(ids, spare, sliced, bounds, threads=threads)

    sizes = np.diff(bounds.sum(axis=0))
    other_bits = max(0, (id_count - 1).bit_length() - bucket_bits)
    passes = -(-other_bits // MAX_DIGIT_BITS)
    digit_bits = -(-other_bits // max(1, passes))
    shifts = ID_SHIFT + bucket_bits + digit_bits * np.arange(passes)
    counters = np.empty((threads, 2**digit_bits), np.int64)
    _sort_buckets(sliced, bounds, sizes.cumsum() - sizes, keys, spare, counters, shifts, threads=threads)
    return (spare if passes % 2 else keys)[: sizes.sum()]


@helper()
def group_start(keys: np.ndarray, at: int) -> int:
    """Return the first place from `at` on where a new id starts, or len(keys)."""
    while 0 < at < len(keys) and keys[at] >> ID_SHIFT == keys[at - 1] >> ID_SHIFT:
        at += 1
    return at if at < len(keys) else len(keys)
