"""SIMD operations on whole rows of a table, for the numba kernels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from topk_train.kernels.precision import COLUMN_FACTOR, MIX_FACTOR, ROW_FACTOR
from topk_train.kernels.simd_ir import (
    INT,
    LONG,
    SHORT,
    element_address,
    emit_along,
    emit_loop,
    emit_prefetch,
    load_vector,
    multiply_add,
    reduce_along,
    row_address,
    splat,
    store_vector,
)

CACHE_LINE_BYTES = 64


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line at a flat offset."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_prefetch(builder, element_address(context, builder, array, *arguments))
        return context.get_dummy_value()

    return types.void(array, types.intp), generate


@intrinsic
def prefetch_row(_: Any, matrix: Any, row: Any) -> Any:
    """Start loading a row of a matrix."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, length = row_address(context, builder, matrix, *arguments)
        step = CACHE_LINE_BYTES * 8 // matrix.dtype.bitwidth
        emit_loop(builder, LONG(0), length, step, lambda index: emit_prefetch(builder, builder.gep(address, [index])))
        return context.get_dummy_value()

    return types.void(matrix, types.intp), generate


@intrinsic
def add_rows(_: Any, out: Any, out_row: Any, has_sum: Any, matrix: Any, rows: Any, coefs: Any) -> Any:
    """Add coefs[i] · matrix[rows[i]], for two tuples and in their order, to out[out_row], or to 0 without `has_sum`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, _ = row_address(context, builder, out, arguments[0], arguments[1])
        terms = [
            row_address(context, builder, matrix, arguments[3], r) for r in cgutils.unpack_tuple(builder, arguments[4])
        ]

        def add(index: Any, lanes: int) -> None:
            total = load_vector(builder, target, index, lanes)
            total = builder.select(arguments[2], total, ir.Constant(total.type, None))
            for (address, _), coef in zip(terms, cgutils.unpack_tuple(builder, arguments[5]), strict=True):
                total = multiply_add(
                    builder, splat(builder, coef, lanes), load_vector(builder, address, index, lanes), total
                )
            store_vector(builder, total, target, index)

        emit_along(builder, terms[0][1], add)
        return context.get_dummy_value()

    return types.void(out, types.intp, types.boolean, matrix, rows, coefs), generate


@intrinsic
def square_sum(_: Any, matrix: Any, row: Any, length: Any) -> Any:
    """Return the sum of the squares of matrix[row, :length]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, _ = row_address(context, builder, matrix, *arguments[:2])
        return reduce_along(
            builder, address, arguments[2], 0.0, lambda values: builder.fmul(values, values), builder.fadd
        )

    return matrix.dtype(matrix, types.intp, types.intp), generate


def _mix(builder: Any, keys: Any) -> Any:
    shift, factor = (splat(builder, INT(number), keys.type.count) for number in (15, MIX_FACTOR))
    return builder.mul(builder.xor(keys, builder.lshr(keys, shift)), factor)


def _round_stochastically(builder: Any, values: Any, row: Any, column: Any, seed: Any) -> Any:
    """Return the bits of `precision.round_stochastically` for a vector of a row, from `column` on."""
    lanes = values.type.count
    integers, sixteen = ir.VectorType(INT, lanes), splat(builder, INT(16), lanes)
    row, column, seed = (builder.trunc(number, INT) for number in (row, column, seed))
    row_key = _mix(builder, _mix(builder, splat(builder, builder.add(builder.mul(row, INT(ROW_FACTOR)), seed), lanes)))
    first_key = builder.add(row_key, splat(builder, builder.mul(column, INT(COLUMN_FACTOR)), lanes))
    keys = builder.add(first_key, ir.Constant(integers, [lane * COLUMN_FACTOR % 2**32 for lane in range(lanes)]))
    is_number = builder.fcmp_ordered("ord", values, values)
    noise = builder.select(is_number, builder.lshr(_mix(builder, keys), sixteen), ir.Constant(integers, None))
    bits = builder.lshr(builder.add(builder.bitcast(values, integers), noise), sixteen)
    return builder.trunc(bits, ir.VectorType(SHORT, lanes))


@intrinsic
def update_row(_: Any, weight: Any, row: Any, shrink: Any, steps: Any, step_row: Any, size: Any, seed: Any) -> Any:
    """Set weight[row] = shrink · weight[row] - size · steps[step_row]. bfloat16 is rounded stochastically."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, length = row_address(context, builder, weight, arguments[0], arguments[1])
        source, _ = row_address(context, builder, steps, arguments[3], arguments[4])

        def update(index: Any, lanes: int) -> None:
            step = builder.fmul(
                splat(builder, builder.fneg(arguments[5]), lanes), load_vector(builder, source, index, lanes)
            )
            new = multiply_add(
                builder, splat(builder, arguments[2], lanes), load_vector(builder, target, index, lanes), step
            )
            if weight.dtype == types.uint16:
                new = _round_stochastically(builder, new, arguments[1], index, arguments[6])
            store_vector(builder, new, target, index)

        emit_along(builder, length, update)
        return context.get_dummy_value()

    return types.void(weight, types.intp, steps.dtype, steps, types.intp, steps.dtype, types.intp), generate
