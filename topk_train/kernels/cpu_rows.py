"""The numba kernels behind `rows.sum_rows` and `rows.descend`.

Both wait for memory more than they compute, so they ask for each table row some entries before they use it.
"""

import numpy as np
import torch

from topk_train.kernels.cpu_groups import ENTRY_MASK, ID_SHIFT, group_entries, group_start
from topk_train.kernels.jit import claim, join, team_kernel
from topk_train.kernels.simd_rows import add_rows, prefetch, prefetch_row, square_sum, update_row

ENTRIES_AHEAD = 12
ENTRIES_PER_CLAIM = 256
MIN_SHARED_WORK = 2**16  # With fewer products than this, waking other threads costs more than they save.


def _threads(entries: int, dim: int) -> int:
    return torch.get_num_threads() if entries * dim >= MIN_SHARED_WORK else 1


@team_kernel()
def _sum_rows(
    team: np.ndarray, table: np.ndarray, ids: np.ndarray, coefs: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    if join(team) < 0:
        return
    sums_per_claim = 1 + ENTRIES_PER_CLAIM * 4 * len(out) // (len(ids) + 1)
    bag = claim(team) * sums_per_claim
    while bag < len(out):
        last_bag = bag + sums_per_claim if bag + sums_per_claim < len(out) else len(out)
        ahead = offsets[bag]
        while bag < last_bag:
            for j in range(out.shape[1]):
                out[bag, j] = 0
            at, end = offsets[bag], offsets[bag + 1]
            while at < end:
                while ahead < at + ENTRIES_AHEAD and ahead < offsets[last_bag]:
                    if ids[ahead] >= 0:
                        prefetch_row(table, ids[ahead])
                    ahead += 1
                if at + 3 < end and (ids[at] | ids[at + 1] | ids[at + 2] | ids[at + 3]) >= 0:
                    rows = (ids[at], ids[at + 1], ids[at + 2], ids[at + 3])
                    add_rows(out, bag, True, table, rows, (coefs[at], coefs[at + 1], coefs[at + 2], coefs[at + 3]))
                    at += 4
                else:
                    if ids[at] >= 0:
                        add_rows(out, bag, True, table, (ids[at],), (coefs[at],))
                    at += 1
            bag += 1
        bag = claim(team) * sums_per_claim


def sum_rows(table: np.ndarray, ids: np.ndarray, coefs: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Write the sums that `rows.sum_rows` describes to `out`."""
    _sum_rows(table, ids, coefs, offsets, out, threads=_threads(len(ids), table.shape[1]))


@team_kernel()
def _descend(
    team: np.ndarray,
    weight: np.ndarray,
    squares: np.ndarray,
    keys: np.ndarray,
    sources: np.ndarray,
    coefs: np.ndarray,
    basis: np.ndarray,
    gradients: np.ndarray,
    rate: float,
    decay: float,
    epsilon: float,
    seed: int,
) -> None:
    worker = join(team)
    if worker < 0:
        return
    part = claim(team)
    while part * ENTRIES_PER_CLAIM < len(keys):
        at = ahead = group_start(keys, part * ENTRIES_PER_CLAIM)
        end, fetched = group_start(keys, (part + 1) * ENTRIES_PER_CLAIM), -1
        while at < end:
            row, has_sum = keys[at] >> ID_SHIFT, False
            while at < end and keys[at] >> ID_SHIFT == row:
                while ahead < at + ENTRIES_AHEAD and ahead < end:
                    prefetch(sources, keys[ahead] & ENTRY_MASK)
                    prefetch(coefs, keys[ahead] & ENTRY_MASK)
                    if keys[ahead] >> ID_SHIFT != fetched:
                        fetched = keys[ahead] >> ID_SHIFT
                        prefetch_row(weight, fetched)
                        prefetch(squares, fetched)
                    ahead += 1
                a = keys[at] & ENTRY_MASK
                if at + 3 < end and keys[at + 3] >> ID_SHIFT == row:
                    b, c, d = keys[at + 1] & ENTRY_MASK, keys[at + 2] & ENTRY_MASK, keys[at + 3] & ENTRY_MASK
                    examples = (sources[a], sources[b], sources[c], sources[d])
                    add_rows(gradients, worker, has_sum, basis, examples, (coefs[a], coefs[b], coefs[c], coefs[d]))
                    at += 4
                else:
                    add_rows(gradients, worker, has_sum, basis, (sources[a],), (coefs[a],))
                    at += 1
                has_sum = True
            step = rate
            if len(squares):
                squares[row] += square_sum(gradients, worker, weight.shape[1]) / weight.shape[1]
                step = rate / (squares[row] ** 0.5 + epsilon)
            update_row(weight, row, 1 - rate * decay, gradients, worker, step, seed)
        part = claim(team)


def descend(
    weight: np.ndarray,
    squares: np.ndarray,
    ids: np.ndarray,
    sources: np.ndarray,
    coefs: np.ndarray,
    basis: np.ndarray,
    rate: float,
    decay: float,
    epsilon: float,
    seed: int,
) -> None:
    """Sum each touched row's gradient and apply it: row-wise Adagrad, or SGD when `squares` is empty.

    `ids`, `sources`, `coefs` and `basis` are the fields of a `RowGradient`. One thread sums a row's entries in their
    order, so the result is the same for any number of threads.
    """
    threads = _threads(len(ids), weight.shape[1])
    # Each thread sums in a row of its own, which starts on a cache line and is padded away from the next.
    gradients = torch.empty(threads, weight.shape[1] // 64 * 64 + 128, dtype=torch.from_numpy(basis[:0]).dtype).numpy()
    entries = (group_entries(ids, len(weight)), sources, coefs, basis)
    _descend(weight, squares, *entries, gradients, rate, decay, epsilon, seed, threads=threads)
