"""The compiler's internals that kernels use: a memory prefetch, a small array on the stack, a vector sum, a bit count.

Each has a plain Python form, for ``NUMBA_DISABLE_JIT=1``.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic


@intrinsic
def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Ask the CPU to start loading ``array[index]``. It never faults."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        flag = cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, flag(0), flag(3), flag(1)])  # For reading, into every cache, as data.
        return context.get_dummy_value()

    return types.none(array, index), generate


@intrinsic(prefer_literal=True)
def _registers(typing_context: Any, length: Any) -> Any:
    """Room for this many floats on the stack. At indices known when compiling, they stay in the CPU's registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(ir.DoubleType(), length.literal_value))
        return builder.bitcast(room, ir.DoubleType().as_pointer())

    return types.CPointer(types.float64)(length), generate


@intrinsic(prefer_literal=True)
def _add_scaled(typing_context: Any, target: Any, at: Any, factor: Any, source: Any, start: Any, length: Any) -> Any:
    """``target[at:][:length] += factor * source[start:][:length]`` on flat arrays, as one vector instruction.

    numba unrolls so short a loop into single numbers, which makes scoring a gene 1.7 times as slow.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def vector_at(number: int) -> Any:
            kind, data = signature.args[number], arguments[number]
            if isinstance(kind, types.Array):
                data = context.make_array(kind)(context, builder, data).data
            vector = ir.VectorType(context.get_data_type(kind.dtype), length.literal_value)
            return builder.bitcast(builder.gep(data, [arguments[number + 1]]), vector.as_pointer())

        doubles, sums = ir.VectorType(ir.DoubleType(), length.literal_value), vector_at(0)
        terms = builder.fpext(builder.load(vector_at(3), align=4), doubles)
        first = builder.insert_element(doubles(ir.Undefined), arguments[2], cgutils.int32_t(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, doubles.count)(None))
        builder.store(builder.fadd(builder.load(sums, align=8), builder.fmul(factors, terms)), sums, align=8)
        return context.get_dummy_value()

    return types.none(target, types.intp, types.float64, source, types.intp, length), generate


def _plain_add_scaled(target: Any, at: int, factor: float, source: Any, start: int, length: int) -> None:
    target.reshape(-1)[int(at) :][:length] += factor * source.reshape(-1)[int(start) :][:length].astype(float)


add_scaled: Any = _plain_add_scaled if config.DISABLE_JIT else _add_scaled
prefetch: Any = (lambda array, index: None) if config.DISABLE_JIT else _prefetch
registers: Any = np.empty if config.DISABLE_JIT else _registers
#: The position of the lowest set bit.
trailing_zeros: Any = (
    (lambda bits: (int(bits) & -int(bits)).bit_length() - 1) if config.DISABLE_JIT else numbers.trailing_zeros
)
