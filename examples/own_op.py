"""Your own pointwise op, as one expression. Train it with: fastnn train --config examples/own_op.yaml"""

import numpy as np

import fastnn
from fastnn import Tensor, nn

# Its kernels and its derivative follow from the expression.
softsign = fastnn.register_op("softsign", lambda x: x / (1 + np.abs(x)))


@fastnn.register_layer("softsign")
class Softsign(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return softsign(x)
