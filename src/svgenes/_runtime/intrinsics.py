"""The compiler's internals that kernels use: a memory prefetch, a small array on the stack, and a bit count.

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


prefetch: Any = (lambda array, index: None) if config.DISABLE_JIT else _prefetch
registers: Any = np.empty if config.DISABLE_JIT else _registers
#: The position of the lowest set bit.
trailing_zeros: Any = (
    (lambda bits: (int(bits) & -int(bits)).bit_length() - 1) if config.DISABLE_JIT else numbers.trailing_zeros
)
