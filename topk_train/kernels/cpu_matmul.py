"""The numba kernels behind `matmul`.

`multiply` transposes a panel of label vectors, so that a SIMD vector holds one entry of several labels. It then keeps
the scores of BLOCK_ROWS rows for the whole panel in registers, and each entry that it loads serves several products.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from topk_train.kernels.jit import claim, join, team_kernel
from topk_train.kernels.simd_ir import (
    DOT_LANES,
    LONG,
    emit_loop,
    load_vector,
    multiply_add,
    row_address,
    shuffle,
    splat,
    store_vector,
)

BLOCK_ROWS = 6
PANEL_VECTORS = 4 if DOT_LANES == 16 else 2  # The sums take three quarters of the 32 or 16 registers.
PANEL_LABELS = PANEL_VECTORS * DOT_LANES
LEAST_TASKS_PER_THREAD = 8  # With fewer panels than this, the rows are split too.
LEAST_TASK_ROWS = 16 * BLOCK_ROWS
CHOSEN_ROWS = 32


@intrinsic
def _transpose_square(_: Any, weight: Any, label: Any, entry: Any, panel: Any, start: Any) -> Any:
    """Set panel[start + j · PANEL_LABELS + i] = weight[label + i, entry + j], for all i and j under DOT_LANES."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        labels = (builder.add(arguments[1], LONG(i)) for i in range(DOT_LANES))
        rows = (row_address(context, builder, weight, arguments[0], label)[0] for label in labels)
        vectors, half = [load_vector(builder, row, arguments[2], DOT_LANES) for row in rows], DOT_LANES // 2
        zipped = [lane + side for lane in range(DOT_LANES) for side in (0, DOT_LANES)]
        # Interleaving the first half of the vectors with the second, log₂ times over, transposes them.
        for _ in range(DOT_LANES.bit_length() - 1):
            vectors = [
                shuffle(builder, first, second, lanes)
                for first, second in zip(vectors[:half], vectors[half:], strict=True)
                for lanes in (zipped[:DOT_LANES], zipped[DOT_LANES:])
            ]
        target = context.make_array(panel)(context, builder, arguments[3]).data
        for j, vector in enumerate(vectors):
            store_vector(builder, vector, target, builder.add(arguments[4], LONG(j * PANEL_LABELS)))
        return context.get_dummy_value()

    return types.void(weight, types.intp, types.intp, panel, types.intp), generate


@intrinsic
def _multiply_block(_: Any, hidden: Any, row: Any, last_row: Any, panel: Any, out: Any, label: Any) -> Any:
    """Score BLOCK_ROWS rows from `row`, though none past `last_row`, into `out` from the column `label`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = [builder.add(arguments[1], LONG(i)) for i in range(BLOCK_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, arguments[2]), row, arguments[2]) for row in rows]
        inputs = [row_address(context, builder, hidden, arguments[0], row) for row in rows]
        columns = context.make_array(panel)(context, builder, arguments[3]).data
        zero = ir.Constant(ir.VectorType(columns.type.pointee, DOT_LANES), None)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(PANEL_VECTORS)] for _ in rows]

        def add(entry: Any) -> None:
            line = builder.gep(columns, [builder.mul(entry, LONG(PANEL_LABELS))])
            vectors = [load_vector(builder, line, LONG(i * DOT_LANES), DOT_LANES) for i in range(PANEL_VECTORS)]
            for (address, _), row_sums in zip(inputs, sums, strict=True):
                value = splat(builder, builder.load(builder.gep(address, [entry])), DOT_LANES)
                for vector, total in zip(vectors, row_sums, strict=True):
                    builder.store(multiply_add(builder, value, vector, builder.load(total)), total)

        emit_loop(builder, LONG(0), inputs[0][1], 1, add)
        for row, row_sums in zip(rows, sums, strict=True):
            target = row_address(context, builder, out, arguments[4], row)[0]
            for i, total in enumerate(row_sums):
                store_vector(builder, builder.load(total), target, builder.add(arguments[5], LONG(i * DOT_LANES)))
        return context.get_dummy_value()

    return types.void(hidden, types.intp, types.intp, panel, out, types.intp), generate


@team_kernel()
def multiply(team: np.ndarray, hidden: np.ndarray, weight: np.ndarray, out: np.ndarray, panels: np.ndarray) -> None:
    """Set out = hidden · weightᵀ, for at least PANEL_LABELS labels. `panels` has room for one panel a thread."""
    worker = join(team)
    if worker < 0:
        return
    panel, (labels, dim) = panels[worker], weight.shape
    num_panels, whole_dim = -(-labels // PANEL_LABELS), dim - dim % DOT_LANES
    parts = max(1, min(LEAST_TASKS_PER_THREAD * len(panels) // num_panels, len(hidden) // LEAST_TASK_ROWS))
    held = -1
    while True:
        task = claim(team)
        if task >= num_panels * parts:
            return
        # The last panel overlaps its neighbour. Both write the same scores there.
        label, part = min(task // parts * PANEL_LABELS, labels - PANEL_LABELS), task % parts
        if label != held:
            held = label
            for i in range(0, PANEL_LABELS, DOT_LANES):
                for j in range(0, whole_dim, DOT_LANES):
                    _transpose_square(weight, label + i, j, panel, j * PANEL_LABELS + i)
            for j in range(whole_dim, dim):
                for i in range(PANEL_LABELS):
                    panel[j * PANEL_LABELS + i] = weight[label + i, j]
        stop = len(hidden) * (part + 1) // parts
        for row in range(len(hidden) * part // parts, stop, BLOCK_ROWS):
            _multiply_block(hidden, row, stop - 1, panel, out, label)


@team_kernel(fastmath={"reassoc", "contract"})
def multiply_chosen(
    team: np.ndarray, hidden: np.ndarray, weight: np.ndarray, ids: np.ndarray, first: int, out: np.ndarray
) -> None:
    """Set out[r, i] = hidden[r] · weight[ids[r, i] - first], or 0 if `weight` has no such row."""
    if join(team) < 0:
        return
    while True:
        start = claim(team) * CHOSEN_ROWS
        if start >= len(ids):
            return
        for row in range(start, min(start + CHOSEN_ROWS, len(ids))):
            for i in range(ids.shape[1]):
                out[row, i] = 0
                label, total = ids[row, i] - first, out[row, i]
                if 0 <= label < len(weight):
                    for j in range(weight.shape[1]):
                        total += hidden[row, j] * weight[label, j]
                    out[row, i] = total
