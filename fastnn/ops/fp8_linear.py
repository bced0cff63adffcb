"""Linear layers whose three GEMMs read 8-bit floats."""

from dataclasses import dataclass

from fastnn.core import arrays, fp8
from fastnn.core.arrays import Destination
from fastnn.core.autograd import Context
from fastnn.core.backend import Array
from fastnn.ops.joined_linear import JoinedLinear


@dataclass(frozen=True)
class Fp8Linear(JoinedLinear):
    """One layer or several, with widths that are multiples of 16. Backward keeps only the transposed FP8 copies.

    Its rounding has no derivative, so it is not in the registry that `gradcheck` goes through.
    """

    name = "fp8_linear"

    def project(self, ctx: Context, rows: Array, weight: Array, bias: Array | None) -> tuple[Array, object, object]:
        x = fp8.quantized(rows, fp8.VALUES, transposed=any(ctx.needs[1::2]))
        w = fp8.quantized(weight, fp8.VALUES, transposed=ctx.needs[0])
        result = arrays.empty(rows, (len(rows), len(weight)))
        fp8.scaled_gemm(x.plain, x.scale, w.plain, w.scale, bias, Destination(result))
        return result, (x.transposed, x.scale), (w.transposed, w.scale)

    def project_back(
        self, ctx: Context, g: Array, x: tuple[Array, Array], weight: tuple[Array, Array], learning: dict[int, slice]
    ) -> Array | None:
        (x_transposed, x_scale), (weight_transposed, weight_scale) = x, weight
        plain, transposed, scale = fp8.quantized(g, fp8.GRADIENTS, transposed=bool(learning))
        if transposed is not None:
            with self.weight_gradients(ctx, learning, transposed, scale, x_transposed, x_scale) as outs:
                for span, out in outs:
                    fp8.scaled_gemm(transposed[span], scale, x_transposed, x_scale, None, out)
        if not ctx.needs[0]:
            return None
        result = arrays.empty(g, (len(g), len(weight_transposed)))
        fp8.scaled_gemm(plain, scale, weight_transposed, weight_scale, None, Destination(result))
        return result
