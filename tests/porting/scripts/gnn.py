"""Graph convolution and graph attention by message passing, trained by an optimizer of the script's own."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import Parameter
from torch.optim.optimizer import Optimizer

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def scatter_softmax(scores: Tensor, index: Tensor, nodes: int) -> Tensor:
    spread = index.view(-1, 1).expand_as(scores)
    highest = scores.new_zeros(nodes, scores.size(1)).scatter_reduce_(
        0, spread, scores.detach(), "amax", include_self=False
    )
    weights = (scores - highest[index]).exp()
    return weights / torch.zeros_like(highest).scatter_add_(0, spread, weights)[index]


class GCNConv(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = Parameter(torch.Tensor(inputs, outputs))
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))

    def forward(self, x, edge_index):
        row, col = edge_index
        scale = torch.zeros(len(x), device=x.device).index_add(0, col, torch.ones_like(col, dtype=x.dtype)).pow(-0.5)
        scale[torch.isinf(scale)] = 0
        messages = (scale[row] * scale[col]).unsqueeze(-1) * torch.mm(x, self.weight)[row]
        return x.new_zeros(len(x), messages.size(-1)).index_add_(0, col, messages)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gcn, self.project, self.head = GCNConv(4, 6), nn.Linear(6, 6, device="cpu"), nn.Linear(12, 2)
        self.attention = nn.ParameterList([nn.Parameter(torch.randn(2, 3)) for _ in range(2)])

    def forward(self, x, edge_index, graph):
        h = self.project(F.elu(self.gcn(x, edge_index))).view(-1, 2, 3)
        scores = sum(
            torch.einsum("...hd,hd->...h", h, a)[ends] for a, ends in zip(self.attention, edge_index, strict=True)
        )
        alpha = scatter_softmax(F.leaky_relu(scores, 0.2), edge_index[1], len(x))
        out = (
            torch.zeros_like(h)
            .index_put_((edge_index[1],), alpha[..., None] * h[edge_index[0]], accumulate=True)
            .flatten(1)
        )
        _, sizes = torch.unique(graph, return_counts=True)
        means = torch.stack([part.mean(0) for part in out.split(sizes.tolist())])
        return self.head(torch.cat([out, means.repeat_interleave(sizes, dim=0)], dim=-1))


class Lamb(Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-4):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                state = self.state[p]
                if len(state) == 0:
                    state["step"] = 0
                    state["exp_avg"] = torch.zeros_like(p, memory_format=torch.preserve_format)
                    state["exp_avg_sq"] = torch.zeros_like(p.data)
                state["step"] += 1
                state["exp_avg"].mul_(beta1).add_(p.grad, alpha=1 - beta1)
                state["exp_avg_sq"].mul_(beta2).addcmul_(p.grad, p.grad, value=1 - beta2)
                update = state["exp_avg"] / (state["exp_avg_sq"] / (1 - beta2 ** state["step"])).sqrt().add_(
                    group["eps"]
                )
                p.data.add_(update, alpha=-group["lr"] * min(p.norm() / torch.linalg.norm(update), 10))
        return loss


def build():
    return Net()


def run(model):
    model, rng = model.to(device), np.random.default_rng(0)
    points = torch.as_tensor(rng.normal(size=(10, 4)), dtype=torch.float32, device=device)
    graph = torch.arange(10, device=device) // 6
    distances = torch.cdist(points, points).masked_fill(graph[:, None] != graph, torch.inf).fill_diagonal_(torch.inf)
    adjacency = torch.zeros(10, 10, dtype=torch.bool, device=device)
    adjacency[torch.arange(10).unsqueeze(1), distances.argsort(dim=1)[:, :2]] = True
    edge_index = adjacency.nonzero(as_tuple=False).t().contiguous()
    labels, train_mask = (points[:, 0] > 0).long(), torch.arange(10, device=device) % 3 != 0
    optimizer = Lamb(model.gcn.parameters(), lr=0.05)
    optimizer.add_param_group({"params": [p for n, p in model.named_parameters() if "gcn" not in n], "lr": 0.02})

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(points, edge_index, graph)[train_mask], labels[train_mask])
        loss.backward()
        return loss

    return [edge_index, *(optimizer.step(closure) for _ in range(4)), optimizer.state[model.head.bias]["exp_avg"]]
