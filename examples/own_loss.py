"""Your own loss. Train with it: fastnn train --config examples/own_loss.yaml"""

import fastnn
import fastnn.nn.functional as F
from fastnn import Tensor


@fastnn.register_loss("poly1")
def poly1(outputs: Tensor, targets: Tensor, epsilon: float = 1.0) -> Tensor:
    """Cross-entropy, plus `epsilon` times the probability of being wrong. One loss for each sample."""
    loss = F.cross_entropy(outputs, targets, reduction="none")
    return loss + epsilon * (1 - (-loss).exp())
