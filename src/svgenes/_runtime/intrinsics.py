"""The compiler's internals that kernels use: a memory prefetch, a small array on the stack, vector sums, a bit count.

Each has a plain Python form, for ``NUMBA_DISABLE_JIT=1``.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.cpython.unsafe import numbers
from numba.extending import intrinsic

#: ``sum_rows`` keeps the sums of this many single-precision columns in the CPU's registers.
WIDTH = 64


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


def _repeated(builder: Any, value: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, vector.count)(None))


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
        factors = _repeated(builder, arguments[2], doubles)
        builder.store(builder.fadd(builder.load(sums, align=8), builder.fmul(factors, terms)), sums, align=8)
        return context.get_dummy_value()

    return types.none(target, types.intp, types.float64, source, types.intp, length), generate


def _plain_add_scaled(target: Any, at: int, factor: float, source: Any, start: int, length: int) -> None:
    target.reshape(-1)[int(at) :][:length] += factor * source.reshape(-1)[int(start) :][:length].astype(float)


@intrinsic
def _sum_rows(typing_context: Any, total: Any, rows: Any, shift: Any, spots: Any, values: Any, run: Any) -> Any:
    """``_plain_sum_rows`` in vector registers. A numba loop would keep its sums in memory."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, rows, spots, values = (
            context.make_array(signature.args[k])(context, builder, arguments[k]) for k in (0, 1, 3, 4)
        )
        vector = ir.VectorType(ir.FloatType(), WIDTH)
        sums, table = cgutils.alloca_once_value(builder, vector(None)), builder.bitcast(rows.data, vector.as_pointer())
        start, stop = cgutils.unpack_tuple(builder, arguments[5])
        with cgutils.for_range(builder, stop, start) as loop:
            spot, value = (builder.load(builder.gep(each.data, [loop.index])) for each in (spots, values))
            row = builder.gep(table, [builder.add(builder.zext(spot, cgutils.intp_t), arguments[2])])
            factors = _repeated(builder, builder.fptrunc(value, ir.FloatType()), vector)
            terms = builder.fmul(factors, builder.load(row, align=4), flags=["contract"])
            builder.store(builder.fadd(builder.load(sums), terms, flags=["contract"]), sums)
        builder.store(builder.load(sums), builder.bitcast(total.data, vector.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(total, rows, types.intp, spots, values, types.UniTuple(types.intp, 2)), generate


def _plain_sum_rows(total: Any, rows: Any, shift: int, spots: Any, values: Any, run: tuple[int, int]) -> None:
    total[:] = values[slice(*run)] @ rows[spots[slice(*run)].astype(int) + shift]


#: For rows of ``WIDTH`` single-precision numbers, and spots and values as in ``kernel_arrays``.
sum_rows: Any = _plain_sum_rows if config.DISABLE_JIT else _sum_rows
add_scaled: Any = _plain_add_scaled if config.DISABLE_JIT else _add_scaled
prefetch: Any = (lambda array, index: None) if config.DISABLE_JIT else _prefetch
registers: Any = np.empty if config.DISABLE_JIT else _registers
#: The position of the lowest set bit.
trailing_zeros: Any = (
    (lambda bits: (int(bits) & -int(bits)).bit_length() - 1) if config.DISABLE_JIT else numbers.trailing_zeros
)
