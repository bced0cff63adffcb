"""A tensor's operators, pointwise methods and matrix multiplication."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias, TypeVar, cast

import numpy as np

from fastnn.core import dtypes
from fastnn.core.dtypes import DTypeLike
from fastnn.core.methods import TensorMethods, numpy_keywords
from fastnn.errors import ShapeError

Operand: TypeAlias = TensorMethods | float
T = TypeVar("T", bound="ArithmeticMethods")

# fmt: off
_ERFINV_MIDDLE = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503,
                  -0.00417768164, 0.246640727, 1.50140941)
_ERFINV_TAILS = (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613,
                 0.00943887047, 1.00167406, 2.83297682)
# fmt: on


def _like_number(x: T, beside: TensorMethods) -> T:
    """As in PyTorch, a tensor with no dimensions neither widens another to float64, nor must share its GPU."""
    if x.dtype == dtypes.float64 and beside.shape and dtypes.is_float(beside.dtype):
        x = x.to(dtypes.accumulator(beside.dtype))
    return x.to(beside.device) if x.device == "cpu" else x


def _operator(name: str) -> Callable[[T, Operand | np.ndarray], T]:
    def operator(self: T, other: Operand | np.ndarray) -> T:
        if isinstance(other, np.ndarray):
            other = self._constant(other)
        if isinstance(other, ArithmeticMethods):
            other = other if other.shape else _like_number(other, self)
            self = self if self.shape else _like_number(self, other)
        return self._apply(name, other)

    return operator


def _reversed_operator(name: str) -> Callable[[T, float], T]:
    return lambda self, other: self._apply_reversed(name, other)


def _function(name: str) -> Callable[[T], T]:
    return lambda self: self._apply(name)


def _on_bits(for_booleans: str, for_integers: str) -> Callable[[T, Operand], T]:
    def operator(self: T, other: Operand) -> T:
        kinds = {self.dtype.kind, (other.dtype if isinstance(other, TensorMethods) else np.dtype(type(other))).kind}
        if not kinds <= set("biu"):
            raise ShapeError("~, &, | and ^ take booleans or integers, not floats: convert with .bool()")
        return self._apply(for_booleans if kinds == {"b"} else for_integers, other)

    return operator


def _polynomial(coefficients: Sequence[float], x: T) -> T:
    """The highest power's comes first."""
    return functools.reduce(
        lambda total, each: total * x + each, coefficients[2:], coefficients[0] * x + coefficients[1]
    )


def choose(condition: T, chosen: Operand, other: Operand) -> T:
    """Elements of `chosen` where `condition` holds, and of `other` elsewhere."""
    if getattr(condition, "dtype", None) != dtypes.boolean:
        raise ShapeError(f"a mask must be a tensor of booleans, not {getattr(condition, 'dtype', type(condition))}")
    return condition._apply("where", chosen, other)


class ArithmeticMethods(TensorMethods):
    __add__ = _operator("add")
    __radd__ = _reversed_operator("add")
    __sub__ = _operator("sub")
    __rsub__ = _reversed_operator("sub")
    mul = multiply = __mul__ = _operator("mul")
    __rmul__ = _reversed_operator("mul")
    true_divide = __truediv__ = _operator("div")
    __rtruediv__ = _reversed_operator("div")
    pow = __pow__ = _operator("pow")
    __rpow__ = _reversed_operator("pow")
    eq = __eq__ = _operator("eq")  # type: ignore[assignment]
    ne = __ne__ = _operator("ne")  # type: ignore[assignment]
    lt = less = __lt__ = _operator("lt")
    le = __le__ = _operator("le")
    gt = greater = __gt__ = _operator("gt")
    ge = __ge__ = _operator("ge")
    __hash__ = object.__hash__
    neg = negative = __neg__ = _function("neg")
    abs = absolute = __abs__ = _function("abs")
    exp = _function("exp")
    log = _function("log")
    sqrt = _function("sqrt")
    relu = _function("relu")
    sigmoid = _function("sigmoid")
    sin = _function("sin")
    cos = _function("cos")
    atan2 = arctan2 = _operator("atan2")
    tanh = _function("tanh")
    square = _function("square")
    rsqrt = _function("rsqrt")
    log1p = _function("log1p")
    expm1 = _function("expm1")
    erf = _function("erf")
    sign = sgn = _function("sign")
    maximum = _operator("maximum")
    minimum = _operator("minimum")
    remainder = __mod__ = _operator("remainder")
    __rmod__ = _reversed_operator("remainder")
    floor_divide = __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _reversed_operator("floor_divide")
    logical_not = _function("logical_not")
    logical_and = _operator("logical_and")
    logical_or = _operator("logical_or")
    bitwise_and = __and__ = __rand__ = _on_bits("logical_and", "bitwise_and")
    bitwise_or = __or__ = __ror__ = _on_bits("logical_or", "bitwise_or")
    bitwise_xor = __xor__ = __rxor__ = _on_bits("ne", "bitwise_xor")

    def bitwise_not(self) -> Self:
        if self.dtype == dtypes.boolean:
            return self.logical_not()
        return self ^ (dtypes.limits(self.dtype)[1] if self.dtype.kind == "u" else -1)

    __invert__ = bitwise_not

    def __lshift__(self, other: Self | int) -> Self:
        return self * 2**other

    def __rshift__(self, other: Self | int) -> Self:
        return self // 2**other

    def __pos__(self) -> Self:
        return self

    def logical_xor(self, other: Self) -> Self:
        return (self != 0) != (other != 0)

    def _as(self, dtype: DTypeLike) -> Self:
        return self if dtype is None else self.to(dtype)

    def add(self, other: Self | float, *, alpha: float = 1) -> Self:
        return self + (other if alpha == 1 else other * alpha)

    def sub(self, other: Self | float, *, alpha: float = 1) -> Self:
        return self - (other if alpha == 1 else other * alpha)

    def div(self, other: Self | float, *, rounding_mode: str | None = None) -> Self:
        if rounding_mode not in (None, "floor", "trunc"):
            raise ValueError(f"rounding_mode must be None, floor or trunc, not {rounding_mode!r}")
        if rounding_mode is None:
            return self / other
        floored = self // other
        return floored if rounding_mode == "floor" else floored + ((floored < 0) & (self % other != 0))

    subtract, divide = sub, div

    def fmod(self, other: Self | float) -> Self:
        return self - self.div(other, rounding_mode="trunc") * other

    def floor(self) -> Self:
        return self._apply("floor" if dtypes.is_float(self.dtype) else "clone")

    def ceil(self) -> Self:
        return -(-self).floor()

    def round(self, *, decimals: int = 0) -> Self:
        if decimals:
            return (self * 10.0**decimals).round() / 10.0**decimals
        return self._apply("round" if dtypes.is_float(self.dtype) else "clone")

    def trunc(self) -> Self:
        return self.ceil().where(self < 0, self.floor())

    def frac(self) -> Self:
        return self - self.trunc()

    def reciprocal(self) -> Self:
        return 1 / self

    def log2(self) -> Self:
        return self.log() / math.log(2)

    def log10(self) -> Self:
        return self.log() / math.log(10)

    def exp2(self) -> Self:
        return 2.0**self

    def tan(self) -> Self:
        return self.sin() / self.cos()

    def asin(self) -> Self:
        return self.atan2(((1 - self) * (1 + self)).sqrt())

    def acos(self) -> Self:
        return ((1 - self) * (1 + self)).sqrt().atan2(self)

    def atan(self) -> Self:
        return self.atan2(1.0)

    def sinh(self) -> Self:
        return (self.expm1() - (-self).expm1()) / 2

    def cosh(self) -> Self:
        return (self.exp() + (-self).exp()) / 2

    def asinh(self) -> Self:
        size = (-self).where(self < 0, self)  # not abs, whose gradient at 0 is 0
        result = (size + size.square() / (1 + (1 + size.square()).sqrt())).log1p()
        return (-result).where(self < 0, result)

    def atanh(self) -> Self:
        return (self.log1p() - (-self).log1p()) / 2

    def acosh(self) -> Self:
        return (self + (self - 1).sqrt() * (self + 1).sqrt()).log()

    arcsin, arccos, arctan, arcsinh, arccosh, arctanh = asin, acos, atan, asinh, acosh, atanh

    def deg2rad(self) -> Self:
        return self * (math.pi / 180)

    def rad2deg(self) -> Self:
        return self * (180 / math.pi)

    def erfinv(self) -> Self:
        """Giles's polynomials, which are good to float32; Newton's method takes float64 further."""
        x = self.to(dtypes.float64 if self.dtype == dtypes.float64 else dtypes.float32)
        w = -((1 - x) * (1 + x)).log()
        middle, tails = _polynomial(_ERFINV_MIDDLE, w - 2.5), _polynomial(_ERFINV_TAILS, w.clamp(min=5).sqrt() - 3)
        y = x * middle.where(w < 5, tails)
        for _ in range(3 * (x.dtype == dtypes.float64)):
            y = y - (y.erf() - x) * y.square().exp() * (math.sqrt(math.pi) / 2)
        return y.where(x.abs() != 1, x.detach() * math.inf)._as(self.dtype if dtypes.is_float(self.dtype) else None)

    def hypot(self, other: Self) -> Self:
        return (self.square() + other.square()).sqrt()

    def logit(self, eps: float | None = None) -> Self:
        p = self if eps is None else self.clamp(eps, 1 - eps)
        return (p / (1 - p)).log()

    def logaddexp(self, other: Self) -> Self:
        high, low = self.maximum(other), self.minimum(other)
        return high + (low - high.masked_fill(high.isinf(), 0)).masked_fill(high.isinf(), -math.inf).exp().log1p()

    def xlogy(self, other: Self) -> Self:
        """`self * log(other)`, and 0 where `self` is 0."""
        return self * choose((self == 0) & ((other <= 0) | other.isinf()), 1, other).log()

    def isnan(self) -> Self:
        return self != self

    def isinf(self) -> Self:
        return self.abs() == math.inf

    def isfinite(self) -> Self:
        return self.abs() < math.inf

    def isclose(self, other: Self, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Self:
        near = (((self - other).abs() <= atol + rtol * other.abs()) & other.isfinite()) | (self == other)
        return near | (self.isnan() & other.isnan()) if equal_nan else near

    def nan_to_num(self, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None) -> Self:
        lowest, highest = dtypes.limits(self.dtype)
        x = self.masked_fill(self == math.inf, highest if posinf is None else posinf)
        x = x.masked_fill(self == -math.inf, lowest if neginf is None else neginf)
        return x.masked_fill(self.isnan(), nan or 0.0)

    def lerp(self, end: Self, weight: Operand) -> Self:
        return self + (end - self) * weight

    def addcmul(self, tensor1: Self, tensor2: Operand, *, value: float = 1) -> Self:
        return self.add(tensor1 * tensor2, alpha=value)

    def addcdiv(self, tensor1: Self, tensor2: Operand, *, value: float = 1) -> Self:
        return self.add(tensor1 / tensor2, alpha=value)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Self:
        if min is None and max is None:
            raise ValueError("clamp needs min, max or both")
        lowest, highest = (-math.inf, math.inf) if dtypes.is_float(self.dtype) else dtypes.limits(self.dtype)
        return self._apply("clamp", lowest if min is None else min, highest if max is None else max)

    clip = clamp

    def clamp_min(self, min: Operand) -> Self:
        return self.clamp(min=min)

    def clamp_max(self, max: Operand) -> Self:
        return self.clamp(max=max)

    def where(self, condition: Self, other: Operand) -> Self:
        return choose(condition, self, other)

    def masked_fill(self, mask: ArithmeticMethods, value: Operand) -> Self:
        if isinstance(value, ArithmeticMethods):
            value = value if value.shape else _like_number(value, self)
        elif not dtypes.is_float(self.dtype):
            value = self.dtype.type(value)
        return cast(Self, choose(mask, value, self).to(self.dtype))

    @numpy_keywords
    def softmax(self, dim: int, dtype: DTypeLike = None) -> Self:
        return self._as(dtype)._along_last("softmax", dim)

    @numpy_keywords
    def log_softmax(self, dim: int, dtype: DTypeLike = None) -> Self:
        return self._as(dtype)._along_last("log_softmax", dim)

    def _along_last(self, name: str, dim: int, **settings: object) -> Self:
        """Apply along `dim` an op that works along the last dimension."""
        x = self if self.shape else self.reshape(1)
        return x.transpose(dim, -1)._apply(name, **settings).transpose(dim, -1).reshape(self.shape)

    def matmul(self, other: Self) -> Self:
        if other.ndim == 1:
            return self.matmul(other.unsqueeze(1)).squeeze(-1)
        if self.ndim == 1:
            return self.unsqueeze(0).matmul(other).squeeze(-2)
        return self._apply("matmul", other)

    mm = bmm = mv = dot = __matmul__ = matmul

    def addmm(self, mat1: Self, mat2: Self, *, beta: float = 1, alpha: float = 1) -> Self:
        """`beta * self + alpha * (mat1 @ mat2)`, batched or not."""
        return self._apply("addmm", mat1, mat2, beta=beta, alpha=alpha)

    baddbmm = addmm

    def addmv(self, mat: Self, vec: Self, *, beta: float = 1, alpha: float = 1) -> Self:
        return self.unsqueeze(-1).addmm(mat, vec.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)

    def outer(self, vec2: Self) -> Self:
        if (self.ndim, vec2.ndim) != (1, 1):
            raise ShapeError(f"outer needs two vectors, and got shapes {self.shape} and {vec2.shape}")
        return self.unsqueeze(1) * vec2

    def cross(self, other: Self, dim: int | None = None) -> Self:
        """Along `dim`, or else the first dimension of size 3."""
        dim = self.shape.index(3) if dim is None and 3 in self.shape else dim
        if dim is None or self.shape[dim] != 3 or other.shape[dim] != 3:
            raise ShapeError(f"cross needs a dimension of size 3, and got shapes {self.shape} and {other.shape}")
        return (self * other.roll(-1, dim) - self.roll(-1, dim) * other).roll(-1, dim)
