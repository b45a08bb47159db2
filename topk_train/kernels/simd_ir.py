"""The pieces of LLVM IR from which the SIMD operations are built.

They are portable, and serve float32 and float64, and tables of bfloat16, which reach numba as uint16.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

DOT_LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
SHORT, INT, LONG = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FUSABLE = ("contract",)


def element_address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Return a pointer to the element at a flat offset in a C-ordered array."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def row_address(context: Any, builder: Any, matrix_type: Any, matrix: Any, row: Any) -> tuple[Any, Any]:
    """Return a pointer to a row of a C-ordered matrix, and the row's length."""
    array = context.make_array(matrix_type)(context, builder, matrix)
    length = builder.extract_value(array.shape, 1)
    return builder.gep(array.data, [builder.mul(row, length)]), length


def as_vector(builder: Any, address: Any, lanes: int) -> Any:
    """Return `address` as a pointer to a vector of so many lanes."""
    return builder.bitcast(address, ir.VectorType(address.type.pointee, lanes).as_pointer())


def shuffle(builder: Any, first: Any, second: Any, lanes_taken: list[int]) -> Any:
    """Return a vector of these lanes of `first` and `second`, laid end to end."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(lanes_taken)), lanes_taken))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    """Return a vector with `value` in every lane."""
    vector = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, INT(0))
    return shuffle(builder, vector, vector, [0] * lanes)


def load_vector(builder: Any, address: Any, index: Any, lanes: int) -> Any:
    """Load the vector at address[index : index + lanes]. bfloat16 becomes float32."""
    vector = builder.load(as_vector(builder, builder.gep(address, [index]), lanes), align=2)
    if address.type.pointee != SHORT:
        return vector
    bits = builder.shl(builder.zext(vector, ir.VectorType(INT, lanes)), splat(builder, INT(16), lanes))
    return builder.bitcast(bits, ir.VectorType(ir.FloatType(), lanes))


def store_vector(builder: Any, vector: Any, address: Any, index: Any) -> None:
    """Store a vector from address[index] on."""
    builder.store(vector, as_vector(builder, builder.gep(address, [index]), vector.type.count), align=2)


def multiply_add(builder: Any, first: Any, second: Any, total: Any) -> Any:
    """Return total + first · second, in one rounding where the processor can."""
    return builder.fadd(total, builder.fmul(first, second, flags=_FUSABLE), flags=_FUSABLE)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Start loading the cache line at `address`."""
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), INT(0), INT(3), INT(1)])


def emit_loop(builder: Any, start: Any, stop: Any, step: int, body: Callable[[Any], None]) -> None:
    """Emit `for index in range(start, stop, step): body(index)`. LLVM would take long to unroll it, for no gain."""
    with cgutils.for_range_slice(builder, start, stop, LONG(step)) as (index, _):
        body(index)
        last_block = builder.block
    hint = builder.module.add_metadata([ir.MetaDataString(builder.module, "llvm.loop.disable_nonforced")])
    loop = builder.module.add_metadata([hint, ir.MetaDataString(builder.module, last_block.name)])
    loop.operands = (loop, hint)  # LLVM wants a loop's description to start with itself.
    last_block.terminator.set_metadata("llvm.loop", loop)


def emit_along(builder: Any, length: Any, body: Callable[[Any, int], None], lanes: int = 2 * DOT_LANES) -> None:
    """Emit `body(index, lanes)` for the whole vectors in `length` entries, and `body(index, 1)` for the rest."""
    whole = builder.and_(length, LONG(-lanes))
    emit_loop(builder, LONG(0), whole, lanes, lambda index: body(index, lanes))
    emit_loop(builder, whole, length, 1, lambda index: body(index, 1))


def _fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine the lanes of a vector into one number."""
    while (half := vector.type.count // 2) > 0:
        vector = combine(*(shuffle(builder, vector, vector, list(range(start, start + half))) for start in (0, half)))
    return builder.extract_element(vector, INT(0))


def reduce_along(
    builder: Any, address: Any, length: Any, start: float, term: Callable[[Any], Any], combine: Any
) -> Any:
    """Combine `start` and `term(vector)` of all vectors in address[:length] into one number."""
    totals = {}
    for lanes in (2 * DOT_LANES, 1):
        first = ir.Constant(ir.VectorType(address.type.pointee, lanes), [start] * lanes)
        totals[lanes] = cgutils.alloca_once_value(builder, first)

    def add(index: Any, lanes: int) -> None:
        builder.store(
            combine(builder.load(totals[lanes]), term(load_vector(builder, address, index, lanes))), totals[lanes]
        )

    emit_along(builder, length, add)
    return combine(*(_fold(builder, builder.load(total), combine) for total in totals.values()))
