"""SIMD operations for the numba kernels, which LLVM does not find by itself.

They are written in portable LLVM IR, for float32 and float64, and for tables of bfloat16, which arrive as uint16.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from topk_train.kernels.precision import COLUMN_FACTOR, MIX_FACTOR, ROW_FACTOR

MASK_LANES = 32
DOT_LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
CACHE_LINE_BYTES = 64
_SHORT, _INT, _LONG = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FUSABLE = ("contract",)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Return a pointer to the element at a flat offset in a C-ordered array."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def _as_vector(builder: Any, address: Any, lanes: int) -> Any:
    return builder.bitcast(address, ir.VectorType(address.type.pointee, lanes).as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes_taken: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes_taken)), lanes_taken))


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, _INT(0))
    return _shuffle(builder, vector, vector, [0] * lanes)


def _load(builder: Any, address: Any, index: Any, lanes: int) -> Any:
    """Load the vector at address[index : index + lanes]. bfloat16 becomes float32."""
    vector = builder.load(_as_vector(builder, builder.gep(address, [index]), lanes), align=2)
    if address.type.pointee != _SHORT:
        return vector
    bits = builder.shl(builder.zext(vector, ir.VectorType(_INT, lanes)), _splat(builder, _INT(16), lanes))
    return builder.bitcast(bits, ir.VectorType(ir.FloatType(), lanes))


def _store(builder: Any, vector: Any, address: Any, index: Any) -> None:
    builder.store(vector, _as_vector(builder, builder.gep(address, [index]), vector.type.count), align=2)


def _multiply_add(builder: Any, first: Any, second: Any, total: Any) -> Any:
    return builder.fadd(total, builder.fmul(first, second, flags=_FUSABLE), flags=_FUSABLE)


def _row(context: Any, builder: Any, matrix_type: Any, matrix: Any, row: Any) -> tuple[Any, Any]:
    """Return a pointer to a row of a C-ordered matrix, and the row's length."""
    array = context.make_array(matrix_type)(context, builder, matrix)
    length = builder.extract_value(array.shape, 1)
    return builder.gep(array.data, [builder.mul(row, length)]), length


def _loop(builder: Any, start: Any, stop: Any, step: int, body: Callable[[Any], None]) -> None:
    """Emit `for index in range(start, stop, step): body(index)`. LLVM would take long to unroll it, for no gain."""
    with cgutils.for_range_slice(builder, start, stop, _LONG(step)) as (index, _):
        body(index)
        last_block = builder.block
    hint = builder.module.add_metadata([ir.MetaDataString(builder.module, "llvm.loop.disable_nonforced")])
    loop = builder.module.add_metadata([hint, ir.MetaDataString(builder.module, last_block.name)])
    loop.operands = (loop, hint)  # LLVM wants a loop's description to start with itself.
    last_block.terminator.set_metadata("llvm.loop", loop)


def _along(builder: Any, length: Any, body: Callable[[Any, int], None], lanes: int = 2 * DOT_LANES) -> None:
    """Emit `body(index, lanes)` for the whole vectors in `length` entries, and `body(index, 1)` for the rest."""
    whole = builder.and_(length, _LONG(-lanes))
    _loop(builder, _LONG(0), whole, lanes, lambda index: body(index, lanes))
    _loop(builder, whole, length, 1, lambda index: body(index, 1))


@intrinsic
def above_mask(_: Any, scores: Any, start: Any, threshold: Any) -> Any:
    """Return a mask of MASK_LANES bits, where bit i is set if scores[start + i] is above `threshold` or is NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, scores, arguments[0], arguments[1])
        values = builder.load(_as_vector(builder, address, MASK_LANES), align=4)
        is_above = builder.fcmp_unordered(">", values, _splat(builder, arguments[2], MASK_LANES))
        return builder.zext(builder.bitcast(is_above, ir.IntType(MASK_LANES)), ir.IntType(64))

    return types.int64(scores, types.intp, scores.dtype), generate


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of a mask that is not 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate


def _prefetch(builder: Any, address: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), _INT(0), _INT(3), _INT(1)])


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line at a flat offset."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _prefetch(builder, _address(context, builder, array, *arguments))
        return context.get_dummy_value()

    return types.void(array, types.intp), generate


@intrinsic
def prefetch_row(_: Any, matrix: Any, row: Any) -> Any:
    """Start loading a row of a matrix."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, length = _row(context, builder, matrix, *arguments)
        step = CACHE_LINE_BYTES * 8 // matrix.dtype.bitwidth
        _loop(builder, _LONG(0), length, step, lambda index: _prefetch(builder, builder.gep(address, [index])))
        return context.get_dummy_value()

    return types.void(matrix, types.intp), generate


@intrinsic
def add_rows(_: Any, out: Any, out_row: Any, has_sum: Any, matrix: Any, rows: Any, coefs: Any) -> Any:
    """Add coefs[i] · matrix[rows[i]], for two tuples and in their order, to out[out_row], or to 0 without `has_sum`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, _ = _row(context, builder, out, arguments[0], arguments[1])
        terms = [_row(context, builder, matrix, arguments[3], r) for r in cgutils.unpack_tuple(builder, arguments[4])]

        def add(index: Any, lanes: int) -> None:
            total = _load(builder, target, index, lanes)
            total = builder.select(arguments[2], total, ir.Constant(total.type, None))
            for (address, _), coef in zip(terms, cgutils.unpack_tuple(builder, arguments[5]), strict=True):
                total = _multiply_add(
                    builder, _splat(builder, coef, lanes), _load(builder, address, index, lanes), total
                )
            _store(builder, total, target, index)

        _along(builder, terms[0][1], add)
        return context.get_dummy_value()

    return types.void(out, types.intp, types.boolean, matrix, rows, coefs), generate


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the lanes of a vector into one number."""
    while (half := vector.type.count // 2) > 0:
        vector = combine(*(_shuffle(builder, vector, vector, list(range(start, start + half))) for start in (0, half)))
    return builder.extract_element(vector, _INT(0))


def _reduce(builder: Any, address: Any, length: Any, start: float, term: Callable[[Any], Any], combine: Any) -> Any:
    """Combine `start` and `term(vector)` of all vectors in address[:length] into one number."""
    totals = {}
    for lanes in (2 * DOT_LANES, 1):
        first = ir.Constant(ir.VectorType(address.type.pointee, lanes), [start] * lanes)
        totals[lanes] = cgutils.alloca_once_value(builder, first)

    def add(index: Any, lanes: int) -> None:
        builder.store(combine(builder.load(totals[lanes]), term(_load(builder, address, index, lanes))), totals[lanes])

    _along(builder, length, add)
    return combine(*(_fold(builder, builder.load(total), combine) for total in totals.values()))


@intrinsic
def square_sum(_: Any, matrix: Any, row: Any, length: Any) -> Any:
    """Return the sum of the squares of matrix[row, :length]."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, _ = _row(context, builder, matrix, *arguments[:2])
        return _reduce(builder, address, arguments[2], 0.0, lambda values: builder.fmul(values, values), builder.fadd)

    return matrix.dtype(matrix, types.intp, types.intp), generate


@intrinsic
def maximum(_: Any, values: Any, start: Any, length: Any) -> Any:
    """Return the largest of values[start : start + length] that is not NaN, or -inf."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def larger(top: Any, value: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", value, top), value, top)

        address = _address(context, builder, values, *arguments[:2])
        return _reduce(builder, address, arguments[2], -math.inf, lambda vector: vector, larger)

    return values.dtype(values, types.intp, types.intp), generate


@intrinsic
def excess_over(_: Any, values: Any, length: Any, threshold: Any) -> Any:
    """Return the sum and the count of the positive values[:length] - threshold, both in the values' dtype."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def total(is_count: bool) -> Any:
            def term(vector: Any) -> Any:
                excess = builder.fsub(vector, _splat(builder, arguments[2], vector.type.count))
                zero, one = (ir.Constant(vector.type, [number] * vector.type.count) for number in (0.0, 1.0))
                return builder.select(builder.fcmp_ordered(">", excess, zero), one if is_count else excess, zero)

            address = _address(context, builder, values, arguments[0], _LONG(0))
            return _reduce(builder, address, arguments[1], 0.0, term, builder.fadd)

        return context.make_tuple(builder, signature.return_type, [total(False), total(True)])

    return types.UniTuple(values.dtype, 2)(values, types.intp, values.dtype), generate


def _mix(builder: Any, keys: Any) -> Any:
    shift, factor = (_splat(builder, _INT(number), keys.type.count) for number in (15, MIX_FACTOR))
    return builder.mul(builder.xor(keys, builder.lshr(keys, shift)), factor)


def _round_stochastically(builder: Any, values: Any, row: Any, column: Any, seed: Any) -> Any:
    """Return the bits of `precision.round_stochastically` for a vector of a row, from `column` on."""
    lanes = values.type.count
    integers, sixteen = ir.VectorType(_INT, lanes), _splat(builder, _INT(16), lanes)
    row, column, seed = (builder.trunc(number, _INT) for number in (row, column, seed))
    row_key = _mix(
        builder, _mix(builder, _splat(builder, builder.add(builder.mul(row, _INT(ROW_FACTOR)), seed), lanes))
    )
    first_key = builder.add(row_key, _splat(builder, builder.mul(column, _INT(COLUMN_FACTOR)), lanes))
    keys = builder.add(first_key, ir.Constant(integers, [lane * COLUMN_FACTOR % 2**32 for lane in range(lanes)]))
    is_number = builder.fcmp_ordered("ord", values, values)
    noise = builder.select(is_number, builder.lshr(_mix(builder, keys), sixteen), ir.Constant(integers, None))
    bits = builder.lshr(builder.add(builder.bitcast(values, integers), noise), sixteen)
    return builder.trunc(bits, ir.VectorType(_SHORT, lanes))


@intrinsic
def update_row(_: Any, weight: Any, row: Any, shrink: Any, steps: Any, step_row: Any, size: Any, seed: Any) -> Any:
    """Set weight[row] = shrink · weight[row] - size · steps[step_row]. bfloat16 is rounded stochastically."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, length = _row(context, builder, weight, arguments[0], arguments[1])
        source, _ = _row(context, builder, steps, arguments[3], arguments[4])

        def update(index: Any, lanes: int) -> None:
            step = builder.fmul(
                _splat(builder, builder.fneg(arguments[5]), lanes), _load(builder, source, index, lanes)
            )
            new = _multiply_add(
                builder, _splat(builder, arguments[2], lanes), _load(builder, target, index, lanes), step
            )
            if weight.dtype == types.uint16:
                new = _round_stochastically(builder, new, arguments[1], index, arguments[6])
            _store(builder, new, target, index)

        _along(builder, length, update)
        return context.get_dummy_value()

    return types.void(weight, types.intp, steps.dtype, steps, types.intp, steps.dtype, types.intp), generate


def _sum_four(builder: Any, vectors: list[Any]) -> Any:
    """Sum the lanes of each of four vectors, and return the four sums as one vector."""

    def folded(vector: Any) -> Any:
        low, high = (_shuffle(builder, vector, vector, list(range(start, start + 8))) for start in (0, 8))
        return builder.fadd(low, high)

    def pair_sums(first: Any, second: Any) -> Any:
        evens = [0, 2, 8, 10, 4, 6, 12, 14]
        odds = [place + 1 for place in evens]
        return builder.fadd(_shuffle(builder, first, second, evens), _shuffle(builder, first, second, odds))

    vectors = vectors if DOT_LANES == 8 else [folded(vector) for vector in vectors]
    halves = pair_sums(pair_sums(*vectors[:2]), pair_sums(*vectors[2:]))
    return builder.fadd(
        _shuffle(builder, halves, halves, [0, 1, 2, 3]), _shuffle(builder, halves, halves, [4, 5, 6, 7])
    )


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
            indices = [builder.select(cgutils.is_neg_int(builder, index), _LONG(0), index) for index in indices]
            return [_row(context, builder, signature.args[at], arguments[at], index)[0] for index in indices]

        lefts, rights, outs = addresses(0), addresses(2), addresses(4)
        later, length = _row(context, builder, weight, arguments[0], arguments[7])
        zero = ir.Constant(ir.VectorType(rights[0].type.pointee, DOT_LANES), None)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in lefts] for _ in rights]

        def add(index: Any, lanes: int) -> None:
            def load(address: Any) -> Any:
                vector = _load(builder, address, index, lanes)
                if lanes == DOT_LANES:
                    return vector
                return builder.insert_element(zero, builder.extract_element(vector, _INT(0)), _INT(0))

            _prefetch(builder, builder.gep(later, [index]))
            right_values = [load(address) for address in rights]
            for place, address in enumerate(lefts):
                value = load(address)
                for row, other in zip(sums, right_values, strict=True):
                    builder.store(_multiply_add(builder, value, other, builder.load(row[place])), row[place])

        _along(builder, length, add, DOT_LANES)
        for row, address in zip(sums, outs, strict=True):
            _store(builder, _sum_four(builder, [builder.load(item) for item in row]), address, arguments[6])
        return context.get_dummy_value()

    return types.void(weight, labels, hidden, rows, out, places, types.intp, types.intp), generate
