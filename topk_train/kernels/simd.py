"""SIMD operations for the numba kernels, which LLVM does not find by itself.

They are written in portable LLVM IR, for float32 and float64.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

MASK_LANES = 32
DOT_LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
CACHE_LINE_FLOATS = 16
_INT = ir.IntType(32)
_FUSABLE = ("contract",)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Return a pointer to the element at a flat offset in a C-ordered array."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def _as_vector(builder: Any, address: Any, lanes: int) -> Any:
    return builder.bitcast(address, ir.VectorType(address.type.pointee, lanes).as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, lanes_taken: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT, len(lanes_taken)), lanes_taken))


@intrinsic
def above_mask(_: Any, scores: Any, start: Any, threshold: Any) -> Any:
    """Return a mask of MASK_LANES bits, where bit i is set if scores[start + i] is above `threshold` or is NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, scores, arguments[0], arguments[1])
        values = builder.load(_as_vector(builder, address, MASK_LANES), align=4)
        thresholds = builder.insert_element(ir.Constant(values.type, None), arguments[2], _INT(0))
        is_above = builder.fcmp_unordered(">", values, _shuffle(builder, thresholds, thresholds, [0] * MASK_LANES))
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
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), _INT(0), _INT(2), _INT(1)])


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line at a flat offset."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _prefetch(builder, _address(context, builder, array, *arguments))
        return context.get_dummy_value()

    return types.void(array, types.intp), generate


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
    _: Any,
    left: Any,
    left_starts: Any,
    right: Any,
    right_starts: Any,
    out: Any,
    out_starts: Any,
    steps: Any,
    ahead: Any,
) -> Any:
    """Compute the dot products of four vectors in `left` with up to three vectors in `right`.

    out[out_starts[r] + i] = left[left_starts[i]:] · right[right_starts[r]:], over steps × DOT_LANES entries.
    All offsets are flat. With so few vectors, all sums stay in registers. The vector left[ahead:] is prefetched
    meanwhile, so that waiting for memory overlaps with the arithmetic.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lefts, rights, outs = (
            [
                _address(context, builder, signature.args[at], arguments[at], start)
                for start in cgutils.unpack_tuple(builder, arguments[at + 1])
            ]
            for at in (0, 2, 4)
        )
        zero = ir.Constant(ir.VectorType(lefts[0].type.pointee, DOT_LANES), None)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in lefts] for _ in rights]
        later = _as_vector(builder, _address(context, builder, left, arguments[0], arguments[7]), DOT_LANES)
        with cgutils.for_range(builder, arguments[6]) as loop:
            _prefetch(builder, builder.gep(later, [loop.index]))

            def load(address: Any) -> Any:
                return builder.load(builder.gep(_as_vector(builder, address, DOT_LANES), [loop.index]), align=4)

            right_values = [load(address) for address in rights]
            for column, address in enumerate(lefts):
                value = load(address)
                for row, other in zip(sums, right_values, strict=True):
                    product = builder.fmul(value, other, flags=_FUSABLE)
                    builder.store(builder.fadd(builder.load(row[column]), product, flags=_FUSABLE), row[column])
        for row, address in zip(sums, outs, strict=True):
            totals = _sum_four(builder, [builder.load(item) for item in row])
            builder.store(totals, _as_vector(builder, address, 4), align=4)
        return context.get_dummy_value()

    return types.void(left, left_starts, right, right_starts, out, out_starts, types.intp, types.intp), generate
