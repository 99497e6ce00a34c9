"""A row of float32 values that a kernel treats as one number, and keeps in the CPU's vector registers.

A loop over so short a row would write every intermediate value to memory. Within kernels, lanes take ``+``, ``-``,
``*``, ``/``, ``min`` and ``max``, with each other or with a number. They work on any CPU.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from svgenes._runtime.jit import kernel
from svgenes._types import FloatArray

#: LLVM handles vectors well only if their length is a power of two, so a row is several of them.
_WIDTH, _N_VECTORS = 16, 5
N_LANES = _WIDTH * _N_VECTORS

_FLOATS, _INTEGERS = (ir.VectorType(kind, _WIDTH) for kind in (ir.FloatType(), cgutils.int32_t))
_VECTORS = ir.ArrayType(_FLOATS, _N_VECTORS)
_ROWS = types.Array(types.float32, 2, "C")


class _Lanes(types.Type):
    pass


_LANES = _Lanes("lanes")
register_model(_Lanes)(partial(models.PrimitiveModel, be_type=_VECTORS))


def empty_rows(n_rows: int) -> FloatArray:
    """Rows x lanes that start on a cache line, so that no load straddles two."""
    spare = np.empty(n_rows * N_LANES + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][: n_rows * N_LANES].reshape(n_rows, N_LANES)


@intrinsic
def load(typing_context: Any, rows: Any, row: Any) -> Any:
    """One row of an array of rows x lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, *args), align=4)

    return _LANES(_ROWS, types.intp), generate


@intrinsic
def store(typing_context: Any, rows: Any, row: Any, lanes: Any) -> Any:
    """Overwrite one row."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, *args[:2]), align=4)
        return context.get_dummy_value()

    return types.none(_ROWS, types.intp, _LANES), generate


@intrinsic
def zeros(typing_context: Any) -> Any:
    """Zero in every lane."""
    return _LANES(), lambda *_: _VECTORS(None)


@kernel(inline=True)
def log(lanes: Any) -> Any:
    """The natural logarithm of positive values, to float32's precision."""
    fraction, exponent = _split(lanes)
    s = (fraction - 1) / (fraction + 1)
    square = s * s
    return exponent * np.log(2) + s * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9)))))


@intrinsic
def _split(typing_context: Any, lanes: Any) -> Any:
    """Like ``frexp``, with a fraction from the root of one half to the root of two."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        least, fractions, exponents = _INTEGERS(int(np.float32(0.5**0.5).view(np.int32))), [], []
        for vector in cgutils.unpack_tuple(builder, args[0]):
            bits = builder.bitcast(vector, _INTEGERS)
            exponent = builder.ashr(builder.sub(bits, least), _INTEGERS(23))
            fractions.append(builder.bitcast(builder.sub(bits, builder.shl(exponent, _INTEGERS(23))), _FLOATS))
            exponents.append(builder.sitofp(exponent, _FLOATS))
        return cgutils.pack_array(builder, [cgutils.pack_array(builder, part) for part in (fractions, exponents)])

    return types.UniTuple(_LANES, 2)(_LANES), generate


def _address(context: Any, builder: Any, rows: Any, row: Any) -> Any:
    data = context.make_array(_ROWS)(context, builder, rows).data
    return builder.gep(builder.bitcast(data, _VECTORS.as_pointer()), [row])


def _vectors(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """The vectors of some lanes, or of a number in every lane."""
    if kind == _LANES:
        return cgutils.unpack_tuple(builder, value)
    first = builder.insert_element(_FLOATS(None), context.cast(builder, value, kind, types.float32), cgutils.int32_t(0))
    return [builder.shuffle_vector(first, first, _INTEGERS(None))] * _N_VECTORS


def _define(function: Callable[..., Any], emit: Callable[[Any, Any, Any], Any]) -> None:
    type_callable(function)(lambda _: lambda left, right: _LANES if _LANES in (left, right) else None)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = map(partial(_vectors, context, builder), signature.args, args)
        return cgutils.pack_array(builder, [emit(builder, *pair) for pair in zip(left, right)])

    for operands in ((_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)):
        lower_builtin(function, *operands)(generate)


_define(operator.add, partial(ir.IRBuilder.fadd, flags=["contract"]))
_define(operator.sub, partial(ir.IRBuilder.fsub, flags=["contract"]))
_define(operator.mul, partial(ir.IRBuilder.fmul, flags=["contract"]))
_define(operator.truediv, partial(ir.IRBuilder.fdiv, flags=["contract"]))
_define(min, lambda builder, left, right: builder.select(builder.fcmp_ordered("<", left, right), left, right))
_define(max, lambda builder, left, right: builder.select(builder.fcmp_ordered(">", left, right), left, right))
