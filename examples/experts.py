"""A mixture of experts, with the balancing loss of the Switch Transformer (Fedus et al., 2021).

Each expert takes up to a fixed number of samples. So no shape depends on the routing, and the step can be replayed.
"""

import math

import fastnn
import fastnn.nn.functional as F
from fastnn import nn


class Experts(nn.Module):
    def __init__(self, width: int, experts: int, active: int, capacity_factor: float):
        super().__init__()
        self.experts, self.active, self.capacity_factor = experts, active, capacity_factor
        self.router = nn.Linear(width, experts, bias=False)
        self.up = nn.Parameter(fastnn.randn(experts, width, 2 * width) / math.sqrt(width))
        self.down = nn.Parameter(fastnn.randn(experts, 2 * width, width) / math.sqrt(2 * width))

    def forward(self, x):
        # In evaluation there is room for all, so that an answer does not depend on the rest of the batch.
        room = math.ceil(self.capacity_factor * self.active * len(x) / self.experts) if self.training else len(x)
        gates = self.router(x).float().softmax(-1)  # (samples, experts)
        chosen = F.one_hot(gates.topk(self.active).indices, self.experts).sum(1)
        places = chosen.cumsum(0) * chosen - 1  # in each expert's queue, or -1
        dispatch = (places.unsqueeze(-1) == fastnn.arange(room, device=x.device)).to(
            x.dtype
        )  # (samples, experts, room)
        queues = fastnn.einsum("ser,sw->erw", dispatch, x)
        answers = F.gelu(queues @ self.up) @ self.down
        mixed = fastnn.einsum("ser,erw->sw", dispatch * gates.unsqueeze(-1).to(x.dtype), answers)
        # It is 1 if all experts are chosen equally often, and grows as the router favours some.
        balance = self.experts * (chosen.float().mean(0) / self.active * gates.mean(0)).sum()
        return mixed, balance


class MixtureOfExperts(nn.Module):
    def __init__(self, input_shape, outputs: int, width: int = 64, experts: int = 4, active: int = 2):
        super().__init__()
        self.stem, self.norm = nn.Linear(math.prod(input_shape), width), nn.LayerNorm(width)
        self.experts, self.head = Experts(width, experts, active, capacity_factor=1.25), nn.Linear(width, outputs)

    def forward(self, images):
        x = self.stem(images.flatten(1))
        mixed, balance = self.experts(self.norm(x))
        return self.head(x + mixed), balance


class Balanced(fastnn.Task):
    def __init__(self, weight: float = 0.01):
        self.weight = weight

    def loss(self, model, batch):
        logits, balance = model(batch["input"])
        errors = F.cross_entropy(logits, batch["target"], reduction="none")
        return {"loss": errors + self.weight * balance, "cross_entropy": errors, "balance": balance}

    def outputs(self, model, batch):
        """These are a classifier's, so the run gets accuracy, F1, `predict` and the rest."""
        return model(batch["input"])[0]
