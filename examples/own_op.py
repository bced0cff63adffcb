"""Your own pointwise op, as one GPU kernel each way. Train it with: fastnn train --config examples/own_op.yaml"""

import numpy as np

import fastnn
from fastnn import Tensor, nn

softsign = fastnn.register_op(
    "softsign",
    (lambda x: x / (1 + np.abs(x)), "x / (1 + fabs(x))"),  # the value, in NumPy and in CUDA
    (lambda g, x: g / (1 + np.abs(x)) ** 2, "g / ((1 + fabs(x)) * (1 + fabs(x)))"),  # x's gradient, from the result's
)


@fastnn.register_layer("softsign")
class Softsign(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return softsign(x)
