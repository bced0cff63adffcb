"""The distributions of `torch.distributions` that policies and variational models use.

Nothing reads a value on the host, so arguments are never validated, and a step that uses them can be recorded.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fastnn.core import dtypes
from fastnn.core.backend import Shape
from fastnn.core.modes import no_grad
from fastnn.core.tensor import Tensor
from fastnn.nn import functional as F
from fastnn.ops.constructors import full, rand, randn
from fastnn.ops.functions import broadcast_tensors

__all__ = ["Bernoulli", "Categorical", "Distribution", "Independent", "Normal", "Uniform", "kl_divergence"]

_LOG_ROOT_2_PI = math.log(2 * math.pi) / 2


def _broadcast(*values: Tensor | float) -> tuple[Tensor, ...]:
    like = next((each for each in values if isinstance(each, Tensor)), None)
    like = full((), 0.0) if like is None else like
    return broadcast_tensors(*(x if isinstance(x, Tensor) else like.new_full((), x) for x in values))


def _off_the_ends(probs: Tensor) -> Tensor:
    eps = dtypes.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


class Distribution:
    batch_shape: Shape
    event_shape: Shape = ()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample through which gradients reach the parameters."""
        raise NotImplementedError(f"{type(self).__name__} has no rsample: use sample and log_prob")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return self.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def entropy(self) -> Tensor:
        raise NotImplementedError


class Normal(Distribution):
    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self.loc, self.scale = _broadcast(loc, scale)
        self.mean, self.mode, self.stddev, self.batch_shape = self.loc, self.loc, self.scale, self.loc.shape

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = randn((*sample_shape, *self.batch_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + noise * self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        return -((value - self.loc) / self.scale).square() / 2 - self.scale.log() - _LOG_ROOT_2_PI

    def cdf(self, value: Tensor) -> Tensor:
        return (1 + ((value - self.loc) / (self.scale * math.sqrt(2))).erf()) / 2

    def entropy(self) -> Tensor:
        return 0.5 + _LOG_ROOT_2_PI + self.scale.log()


class Uniform(Distribution):
    def __init__(self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None) -> None:
        self.low, self.high = _broadcast(low, high)
        self.batch_shape = self.low.shape

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shares = rand((*sample_shape, *self.batch_shape), dtype=self.low.dtype, device=self.low.device)
        return self.low.lerp(self.high, shares)

    def log_prob(self, value: Tensor) -> Tensor:
        return (-self.entropy()).where((value >= self.low) & (value < self.high), -math.inf)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Bernoulli(Distribution):
    def __init__(
        self, probs: Tensor | float | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        if probs is not None and logits is None:
            (self.probs,) = _broadcast(probs)
            self.logits = _off_the_ends(self.probs).logit()
        elif logits is not None and probs is None:
            self.probs, self.logits = logits.sigmoid(), logits
        else:
            raise ValueError("Bernoulli needs probs or logits, and not both")
        self.mean, self.batch_shape = self.probs, self.probs.shape

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.probs.detach().expand((*sample_shape, *self.batch_shape)).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        return -F.binary_cross_entropy_with_logits(*broadcast_tensors(self.logits, value), reduction="none")

    def entropy(self) -> Tensor:
        return -self.log_prob(self.probs)


class Categorical(Distribution):
    """Over the last dimension."""

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        if probs is not None and logits is None:
            self.probs = probs / probs.sum(-1, keepdim=True)
            self.logits = _off_the_ends(self.probs).log()
        elif logits is not None and probs is None:
            self.probs, self.logits = logits.softmax(-1), logits.log_softmax(-1)
        else:
            raise ValueError("Categorical needs probs or logits, and not both")
        self.batch_shape = self.probs.shape[:-1]

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = self.probs.multinomial(math.prod(sample_shape), replacement=True)
        return draws.movedim(-1, 0).reshape((*sample_shape, *self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        chosen, logits = broadcast_tensors(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, chosen[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits.clamp(min=dtypes.finfo(self.logits.dtype).min)).sum(-1)


class Independent(Distribution):
    """Makes one event of the last dimensions of a batch."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        shape, kept = base_distribution.batch_shape, len(base_distribution.batch_shape) - reinterpreted_batch_ndims
        self.batch_shape, self.event_shape = shape[:kept], shape[kept:] + base_distribution.event_shape

    def joined(self, terms: Tensor) -> Tensor:
        return terms.sum(range(-self.reinterpreted_batch_ndims, 0)) if self.reinterpreted_batch_ndims else terms

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.joined(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self.joined(self.base_dist.entropy())


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    match p, q:
        case Normal(), Normal():
            ratio = (p.scale / q.scale).square()
            return (ratio + ((p.loc - q.loc) / q.scale).square() - 1 - ratio.log()) / 2
        case Categorical(), Categorical():
            return (p.probs * (p.logits - q.logits).masked_fill(p.probs == 0, 0)).sum(-1)
        case Bernoulli(), Bernoulli():
            return p.log_prob(p.probs) - q.log_prob(p.probs)
        case Independent(), Independent() if p.reinterpreted_batch_ndims == q.reinterpreted_batch_ndims:
            return p.joined(kl_divergence(p.base_dist, q.base_dist))
    raise NotImplementedError(f"there is no KL divergence of a {type(p).__name__} from a {type(q).__name__}")
