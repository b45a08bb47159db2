"""SIMD operations on scores for the numba kernels, which LLVM finds slowly by itself, or not at all."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from topk_train.kernels.simd_ir import (
    DOT_LANES,
    INT,
    LONG,
    as_vector,
    element_address,
    emit_along,
    emit_prefetch,
    load_vector,
    multiply_add,
    reduce_along,
    row_address,
    shuffle,
    splat,
    store_vector,
)

MASK_LANES = 32


@intrinsic
def above_mask(_: Any, scores: Any, start: Any, threshold: Any) -> Any:
    """Return a mask of MASK_LANES bits, where bit i is set if scores[start + i] is above `threshold` or is NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = element_address(context, builder, scores, arguments[0], arguments[1])
        values = builder.load(as_vector(builder, address, MASK_LANES), align=4)
        is_above = builder.fcmp_unordered(">", values, splat(builder, arguments[2], MASK_LANES))
        return builder.zext(builder.bitcast(is_above, ir.IntType(MASK_LANES)), ir.IntType(64))

    return types.int64(scores, types.intp, scores.dtype), generate


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of a mask that is not 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate


@intrinsic
def maximum(_: Any, values: Any, start: Any, length: Any) -> Any:
    """Return the largest of values[start : start + length] that is not NaN, or -inf."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def larger(top: Any, value: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", value, top), value, top)

        address = element_address(context, builder, values, *arguments[:2])
        return reduce_along(builder, address, arguments[2], -math.inf, lambda vector: vector, larger)

    return values.dtype(values, types.intp, types.intp), generate


@intrinsic
def excess_over(_: Any, values: Any, length: Any, threshold: Any) -> Any:
    """Return the sum and the count of the positive values[:length] - threshold, both in the values' dtype."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def total(is_count: bool) -> Any:
            def term(vector: Any) -> Any:
                excess = builder.fsub(vector, splat(builder, arguments[2], vector.type.count))
                zero, one = (ir.Constant(vector.type, [number] * vector.type.count) for number in (0.0, 1.0))
                return builder.select(builder.fcmp_ordered(">", excess, zero), one if is_count else excess, zero)

            address = element_address(context, builder, values, arguments[0], LONG(0))
            return reduce_along(builder, address, arguments[1], 0.0, term, builder.fadd)

        return context.make_tuple(builder, signature.return_type, [total(False), total(True)])

    return types.UniTuple(values.dtype, 2)(values, types.intp, values.dtype), generate


def _sum_four(builder: Any, vectors: list[Any]) -> Any:
    """Sum the lanes of each of four vectors, and return the four sums as one vector."""

    def folded(vector: Any) -> Any:
        low, high = (shuffle(builder, vector, vector, list(range(start, start + 8))) for start in (0, 8))
        return builder.fadd(low, high)

    def pair_sums(first: Any, second: Any) -> Any:
        evens = [0, 2, 8, 10, 4, 6, 12, 14]
        odds = [place + 1 for place in evens]
        return builder.fadd(shuffle(builder, first, second, evens), shuffle(builder, first, second, odds))

    vectors = vectors if DOT_LANES == 8 else [folded(vector) for vector in vectors]
    halves = pair_sums(pair_sums(*vectors[:2]), pair_sums(*vectors[2:]))
    return builder.fadd(shuffle(builder, halves, halves, [0, 1, 2, 3]), shuffle(builder, halves, halves, [4, 5, 6, 7]))


@intrinsic
def four_dots(
    _: Any, weight: Any, labels: Any, hidden: Any, rows: Any, out: Any, places: Any, column: Any, ahead: Any
) -> Any:
    """Set out[places[r], column + i] = weight[labels[i]] · hidden[rows[r]], for four labels and a few rows.

    With so few vectors, all sums stay in registers. A label of -1 reads label 0. The vector weight[ahead] is prefetched
    meanwhile, so that waiting for memory overlaps with the arithmetic.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def addresses(at: int) -> list[Any]:
            indices = cgutils.unpack_tuple(builder, arguments[at + 1])
            indices = [builder.select(cgutils.is_neg_int(builder, index), LONG(0), index) for index in indices]
            return [row_address(context, builder, signature.args[at], arguments[at], index)[0] for index in indices]

        lefts, rights, outs = addresses(0), addresses(2), addresses(4)
        later, length = row_address(context, builder, weight, arguments[0], arguments[7])
        zero = ir.Constant(ir.VectorType(rights[0].type.pointee, DOT_LANES), None)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in lefts] for _ in rights]

        def add(index: Any, lanes: int) -> None:
            def load(address: Any) -> Any:
                vector = load_vector(builder, address, index, lanes)
                if lanes == DOT_LANES:
                    return vector
                return builder.insert_element(zero, builder.extract_element(vector, INT(0)), INT(0))

            emit_prefetch(builder, builder.gep(later, [index]))
            right_values = [load(address) for address in rights]
            for place, address in enumerate(lefts):
                value = load(address)
                for row, other in zip(sums, right_values, strict=True):
                    builder.store(multiply_add(builder, value, other, builder.load(row[place])), row[place])

        emit_along(builder, length, add, DOT_LANES)
        for row, address in zip(sums, outs, strict=True):
            store_vector(builder, _sum_four(builder, [builder.load(item) for item in row]), address, arguments[6])
        return context.get_dummy_value()

    return types.void(weight, labels, hidden, rows, out, places, types.intp, types.intp), generate
