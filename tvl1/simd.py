"""A Numba type for eight float32 lanes, so that per-pixel arithmetic compiles to SIMD code.

LLVM does not auto-vectorise the solver's loops: it cannot prove that the planes of one buffer do
not alias, and the warp requires gathers. These intrinsics emit portable vector IR directly. None
checks bounds; they rely on the margins that `tvl1.buffer_layout` allocates.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANE_COUNT = 8
Floats = Any
"""For annotations: eight floats on the CPU, one on the GPU."""

_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INT_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT)
_FMA_FLAGS = ("contract",)
# Typed as Any, because its annotations include the typing context, which callers do not pass.
intrinsic: Any = extending.intrinsic


class _LanesType(types.Type):
    pass


_LANES_TYPE = _LanesType("Lanes")
register_model(_LanesType)(
    lambda manager, value_type: models.PrimitiveModel(manager, value_type, _FLOAT_VECTOR)
)


def _shuffle_vectors(builder: Any, left: Any, right: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(indices))(indices))


def _broadcast_scalar(builder: Any, scalar: Any) -> Any:
    undefined = ir.VectorType(scalar.type, LANE_COUNT)(ir.Undefined)
    vector = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return _shuffle_vectors(builder, vector, undefined, [0] * LANE_COUNT)


def _convert_to_vector(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
    """Return `value` as a vector, broadcasting it if it is a scalar."""
    if value_type == _LANES_TYPE:
        return value
    return _broadcast_scalar(builder, context.cast(builder, value, value_type, types.float32))


def _define_binary_operation(function: Callable[..., Any], emit_ir: Callable[..., Any]) -> None:
    """Overload a binary function for vector operands, and for a vector with a scalar."""

    @type_callable(function)
    def infer_type(_: Any) -> Any:
        return lambda left, right: _LANES_TYPE if _LANES_TYPE in (left, right) else None

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(signature.args, values, strict=True)
        return emit_ir(builder, *(_convert_to_vector(context, builder, *pair) for pair in pairs))

    for operand_types in (
        (_LANES_TYPE, _LANES_TYPE),
        (_LANES_TYPE, types.Number),
        (types.Number, _LANES_TYPE),
    ):
        lower_builtin(function, *operand_types)(lower_call)


def select_min(left: Any, right: Any) -> Any:
    """Return the lane-wise minimum; `right` if either value is NaN."""


def select_max(left: Any, right: Any) -> Any:
    """Return the lane-wise maximum; `right` if either value is NaN."""


_define_binary_operation(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_FMA_FLAGS))
_define_binary_operation(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FMA_FLAGS))
_define_binary_operation(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FMA_FLAGS))
_define_binary_operation(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define_binary_operation(
    select_min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
)
_define_binary_operation(
    select_max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)


def _define_llvm_intrinsic(name: str) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR])
        function = cgutils.get_or_insert_function(
            builder.module, function_type, f"llvm.{name}.v{LANE_COUNT}f32"
        )
        return builder.call(
            function, [_convert_to_vector(context, builder, signature.args[0], values[0])]
        )

    return intrinsic(lambda _, value: (_LANES_TYPE(value), emit_ir))


sqrt = _define_llvm_intrinsic("sqrt")
floor = _define_llvm_intrinsic("floor")


def _get_pointer(
    context: Any, builder: Any, value_type: Any, array: Any, index: Any, target_type: Any
) -> Any:
    data = context.make_array(value_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index], inbounds=True), target_type.as_pointer())


@intrinsic
def load_lanes(_: Any, memory: Any, index: Any) -> Any:
    """Load the vector that starts at `memory[index]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(
            _get_pointer(context, builder, memory, values[0], values[1], _FLOAT_VECTOR), align=4
        )

    return _LANES_TYPE(memory, types.intp), emit_ir


@intrinsic
def store_lanes(_: Any, memory: Any, index: Any, value: Any) -> Any:
    """Store `value` as the vector that starts at `memory[index]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _get_pointer(context, builder, memory, values[0], values[1], _FLOAT_VECTOR)
        builder.store(_convert_to_vector(context, builder, value, values[2]), pointer, align=4)

    return types.void(memory, types.intp, value), emit_ir


@intrinsic
def broadcast_value(_: Any, value: Any) -> Any:
    """Return a vector with the scalar `value` in every lane."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _convert_to_vector(context, builder, value, values[0])

    return _LANES_TYPE(value), emit_ir


@intrinsic
def get_lane_columns(_: Any, x: Any) -> Any:
    """Return the float vector x, x + 1, ..., x + 7."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fadd(
            _convert_to_vector(context, builder, x, values[0]),
            _FLOAT_VECTOR(list(range(LANE_COUNT))),
        )

    return _LANES_TYPE(x), emit_ir


@intrinsic
def mask_lanes(_: Any, count: Any, value: Any) -> Any:
    """Return `value` in the first `count` lanes, and zero in the others."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        mask = builder.icmp_signed(
            "<", _INT_VECTOR(list(range(LANE_COUNT))), _broadcast_scalar(builder, values[0])
        )
        return builder.select(
            mask, _convert_to_vector(context, builder, value, values[1]), _FLOAT_VECTOR(None)
        )

    return _LANES_TYPE(types.int32, value), emit_ir


@intrinsic
def sum_lanes(_: Any, value: Any) -> Any:
    """Return the sum of the lanes of `value`."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = ir.FloatType()(0)
        for lane in range(LANE_COUNT):
            total = builder.fadd(total, builder.extract_element(values[0], ir.IntType(32)(lane)))
        return total

    return types.float32(_LANES_TYPE), emit_ir


@intrinsic
def gather_taps(_: Any, memory: Any, origin: Any, pitch: Any, y: Any, x: Any) -> Any:
    """Return four vectors: each lane's four floats from `memory[origin + y * pitch + x]` on.

    `y` and `x` must hold integer values. One 128-bit load per lane and a transposition are
    faster than four gather instructions.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, start, row_length, row_indices, column_indices = values
        row_indices = builder.fptosi(
            _convert_to_vector(context, builder, y, row_indices), _INT_VECTOR
        )
        row_offsets = builder.mul(row_indices, _broadcast_scalar(builder, row_length))
        offsets = builder.add(row_offsets, builder.fptosi(column_indices, _INT_VECTOR))
        tap_type = ir.VectorType(ir.FloatType(), 4)
        lane_taps = []
        for lane in range(LANE_COUNT):
            offset = builder.extract_element(offsets, ir.IntType(32)(lane))
            index = builder.add(start, builder.sext(offset, start.type))
            lane_taps.append(
                builder.load(
                    _get_pointer(context, builder, memory, array, index, tap_type), align=4
                )
            )
        a, b, c, d = (
            _shuffle_vectors(builder, lane_taps[i], lane_taps[i + 4], list(range(8)))
            for i in range(4)
        )
        tap_vectors = []
        for unpack_indices in [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]:
            ab, cd = (
                _shuffle_vectors(builder, a, b, unpack_indices),
                _shuffle_vectors(builder, c, d, unpack_indices),
            )
            for shuffle_indices in [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]:
                tap_vectors.append(_shuffle_vectors(builder, ab, cd, shuffle_indices))
        return context.make_tuple(builder, signature.return_type, tap_vectors)

    return types.UniTuple(_LANES_TYPE, 4)(memory, types.intp, types.int32, y, _LANES_TYPE), emit_ir
