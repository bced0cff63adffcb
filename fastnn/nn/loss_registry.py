"""The losses that a `loss:` block can name.

Each takes float32 outputs, the targets and its own settings, and gives a loss for each target. Those made for
pairs of vectors pair each output with the one-hot vector of its class, and of its strongest rival. So the largest
output is still the guess, and no sample's loss depends on the rest of its batch.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

from fastnn.core import dtypes
from fastnn.core.tensor import Tensor
from fastnn.nn import functional as F
from fastnn.nn.functional.distance import checked_temperature
from fastnn.nn.functional.loss import focused, weighted_cross_entropy

LossFunction = TypeVar("LossFunction", bound=Callable[..., Tensor])

# For regression: `values` predicts the targets; `raw` needs them unstandardised; `none` has no meaning there.
Regression = Literal["values", "raw", "none"]
# What a classifier's outputs are, once it is trained.
Outputs = Literal["logits", "independent logits", "probabilities"]


class Loss(NamedTuple):
    function: Callable[..., Tensor]
    regression: Regression = "values"
    built_in: bool = False
    outputs: Outputs = "logits"


LOSSES: dict[str, Loss] = {}


def register_loss(name: str) -> Callable[[LossFunction], LossFunction]:
    """Decorator for `function(outputs, targets, **settings)`, which returns a loss for each sample or target."""
    if name == "auto" or (name in LOSSES and LOSSES[name].built_in):
        raise ValueError(f"{name} is one of fastnn's own losses: choose another name")
    return _adding(name, "values", built_in=False)


def _adding(
    name: str, regression: Regression, outputs: Outputs = "logits", built_in: bool = True
) -> Callable[[LossFunction], LossFunction]:
    def add(function: LossFunction) -> LossFunction:
        LOSSES[name] = Loss(function, regression, built_in, outputs)
        return function

    return add


def _dense(outputs: Tensor, targets: Tensor) -> Tensor:
    """Targets of the outputs' shape: class numbers become one-hot."""
    if dtypes.is_float(targets.dtype):
        return targets
    return F.one_hot(targets, outputs.shape[-1]).to(outputs.dtype)


def _rival(outputs: Tensor, dense: Tensor) -> Tensor:
    return _dense(outputs, outputs.detach().masked_fill(dense > 0, -math.inf).argmax(-1))


@_adding("cross_entropy", "none")
def _cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    return weighted_cross_entropy(outputs, targets, None, -100, 0.0)[0]


@_adding("nll", "none")
def _nll(outputs: Tensor, targets: Tensor) -> Tensor:
    dense = _dense(outputs, targets)
    return -(outputs.where(dense > 0, 0.0) * dense).sum(-1)


@_adding("focal", "none")
def _focal(outputs: Tensor, targets: Tensor, gamma: float = 2.0) -> Tensor:
    if dtypes.is_float(targets.dtype):
        return (focused(-outputs.log_softmax(-1), gamma) * targets).sum(-1)
    return focused(_cross_entropy(outputs, targets), gamma)


@_adding("kl_div", "raw")
def _kl_div(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.kl_div(outputs.log_softmax(-1), _dense(outputs, targets), reduction="none").sum(-1)


@_adding("dice", "raw", "independent logits")
def _dice(outputs: Tensor, targets: Tensor, smooth: float = 1.0) -> Tensor:
    rows = [each.flatten(0, -2) for each in (outputs.sigmoid(), _dense(outputs, targets))]
    return F.dice_loss(*rows, smooth=smooth, reduction="none").reshape(outputs.shape[:-1])


@_adding("bce", "raw", "probabilities")
def _bce(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy(outputs, _dense(outputs, targets), reduction="none")


@_adding("bce_with_logits", "raw", "independent logits")
def _bce_with_logits(outputs: Tensor, targets: Tensor, pos_weight: float = 1.0) -> Tensor:
    boost = outputs.new_full((), pos_weight)
    return F.binary_cross_entropy_with_logits(outputs, _dense(outputs, targets), reduction="none", pos_weight=boost)


@_adding("mse", "values", "probabilities")
def _mse(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(outputs, _dense(outputs, targets), reduction="none")


@_adding("l1", "values", "probabilities")
def _l1(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.l1_loss(outputs, _dense(outputs, targets), reduction="none")


@_adding("huber", "values", "probabilities")
def _huber(outputs: Tensor, targets: Tensor, delta: float = 1.0) -> Tensor:
    return F.huber_loss(outputs, _dense(outputs, targets), "none", delta)


@_adding("smooth_l1", "values", "probabilities")
def _smooth_l1(outputs: Tensor, targets: Tensor, beta: float = 1.0) -> Tensor:
    return F.smooth_l1_loss(outputs, _dense(outputs, targets), reduction="none", beta=beta)


@_adding("gaussian_nll", "values", "probabilities")
def _gaussian_nll(outputs: Tensor, targets: Tensor, var: float = 1.0, full: bool = False) -> Tensor:
    return F.gaussian_nll_loss(outputs, _dense(outputs, targets), var, full, reduction="none")


@_adding("poisson_nll", "raw")
def _poisson_nll(outputs: Tensor, targets: Tensor, log_input: bool = True, full: bool = False) -> Tensor:
    return F.poisson_nll_loss(outputs, _dense(outputs, targets), log_input, full, reduction="none")


@_adding("cosine_embedding", "raw")
def _cosine_embedding(outputs: Tensor, targets: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(outputs, _dense(outputs, targets), -1)


@_adding("margin_ranking", "none")
def _margin_ranking(outputs: Tensor, targets: Tensor, margin: float = 1.0) -> Tensor:
    dense = _dense(outputs, targets)
    own, rival = ((outputs * each).sum(-1) for each in (dense, _rival(outputs, dense)))
    return F.margin_ranking_loss(own, rival, outputs.new_ones(()), margin, reduction="none")


@_adding("triplet", "none")
def _triplet(outputs: Tensor, targets: Tensor, margin: float = 1.0, p: float = 2.0) -> Tensor:
    dense = _dense(outputs, targets)
    return F.triplet_margin_loss(outputs, dense, _rival(outputs, dense), margin, p, reduction="none")


@_adding("contrastive", "none")
def _contrastive(outputs: Tensor, targets: Tensor, margin: float = 1.0) -> Tensor:
    dense = _dense(outputs, targets)
    pull = F.contrastive_loss(outputs, dense, outputs.new_ones(()), margin, reduction="none")
    return pull + F.contrastive_loss(outputs, _rival(outputs, dense), outputs.new_zeros(()), margin, reduction="none")


@_adding("info_nce", "none")
def _info_nce(outputs: Tensor, targets: Tensor, temperature: float = 0.07) -> Tensor:
    return _cross_entropy(F.normalize(outputs, dim=-1) / checked_temperature(temperature), targets)
