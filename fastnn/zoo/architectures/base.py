"""What every architecture declares, and the pieces that several are made of."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from fastnn import nn
from fastnn.config.base import Settings
from fastnn.core.modes import using
from fastnn.core.tensor import Tensor
from fastnn.data.base import TARGET_FORMS, DataInfo, TaskName
from fastnn.errors import UserError
from fastnn.nn.module import blank
from fastnn.zoo.architectures.family import Family

Count = Annotated[int, Field(ge=1)]
Depth = Annotated[int, Field(ge=1, le=1000)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "tanh"]

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}


class Architecture(Settings):
    """The keys of one family of models. A card is a set of values for them."""

    input_kinds: ClassVar[tuple[str, ...]] = ("image",)
    tasks: ClassVar[tuple[TaskName, ...]] = ("classification",)  # and any other that has outputs for the same things
    families: ClassVar[tuple[Family, ...]] = ()  # the published models that it can load
    added_keys: ClassVar[tuple[str, ...]] = ()  # older checkpoints lack them, and their defaults give those models

    @classmethod
    def is_complete(cls, keys: Collection[str]) -> bool:
        """Whether `keys` are all that a checkpoint stores."""
        return all(key in keys or key in cls.added_keys for key in cls.model_fields)

    def suits(self, info: DataInfo) -> bool:
        return info.input_kind in self.input_kinds and any(TARGET_FORMS[t].per == info.target.per for t in self.tasks)

    def filled(self, info: DataInfo) -> Self:
        """With the defaults that follow from other keys, and from the data."""
        defaults = self.defaults(info)
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})

    def defaults(self, info: DataInfo) -> dict[str, object]:
        """For the keys whose default is None."""
        return {}

    def build(self, info: DataInfo) -> nn.Module:
        raise NotImplementedError


class Encoder(nn.Module):
    """A convolutional classifier whose stages a U-Net can read."""

    head_layers: ClassVar[tuple[str, ...]]  # the attributes that `feature_maps` does not use

    def feature_maps(self, x: Tensor) -> Iterator[Tensor]:
        """What each stage makes of the one before it."""
        raise NotImplementedError

    def last_map(self, x: Tensor) -> Tensor:
        return deque(self.feature_maps(x), maxlen=1).pop()


class StagedSequential(nn.Sequential, Encoder):
    """A list of `features`, then a `classifier`."""

    head_layers = ("classifier",)
    features: nn.Sequential

    def feature_maps(self, x: Tensor) -> Iterator[Tensor]:
        for layer in self.features:
            yield (x := layer(x))


def require_divisible(settings: Architecture, whole: str, parts: str) -> None:
    total, count = getattr(settings, whole), getattr(settings, parts)
    if total % count:
        raise UserError(f"{whole} ({total}) must be a multiple of {parts} ({count})", ("model", parts))


def vocabulary_size(wanted: int | None, info: DataInfo) -> int:
    """A published table may have more rows than its tokenizer has tokens."""
    tokens = info.vocabulary or info.outputs
    if wanted is not None and wanted < tokens:
        raise UserError(
            f"the model knows {wanted} tokens and the data has {tokens}: use the model's own tokenizer",
            ("model", "vocabulary"),
        )
    return wanted or tokens


def rounded_channels(wanted: float) -> int:
    """The nearest multiple of 8 that is not more than a tenth too few."""
    nearest = max(8, int(wanted + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * wanted else nearest


def drop_path_rates(last: float, blocks: int) -> Iterator[float]:
    """Stochastic depth (Huang et al., 2016) rises evenly, from none in the first block."""
    return (last * index / max(blocks - 1, 1) for index in range(blocks))


# These make a layer without its default weights and then draw them once, which halves a large model's start.


def normal_parameter(*shape: int, std: float = 0.02) -> nn.Parameter:
    return nn.Parameter(nn.init.normal_(blank(shape), std=std))


def constant_parameter(width: int, value: float) -> nn.Parameter:
    return nn.Parameter(nn.init.constant_(blank((width,)), value))


def normal_linear(inputs: int, outputs: int, bias: bool = True, std: float = 0.02) -> nn.Linear:
    with using(shapes_only=True):
        layer = nn.Linear(inputs, outputs, bias)
    layer.weight = normal_parameter(outputs, inputs, std=std)
    layer.bias = nn.Parameter(nn.init.zeros_(blank((outputs,)))) if bias else None
    return layer


def normal_embedding(rows: int, width: int, std: float = 0.02) -> nn.Embedding:
    with using(shapes_only=True):
        layer = nn.Embedding(rows, width)
    layer.weight = normal_parameter(rows, width, std=std)
    return layer


def output_head(embedding: nn.Embedding, tied: bool) -> nn.Linear:
    """From hidden states to the logits of `embedding`'s tokens."""
    if not tied:
        return normal_linear(embedding.embedding_dim, embedding.num_embeddings, bias=False)
    with using(shapes_only=True):
        head = nn.Linear(embedding.embedding_dim, embedding.num_embeddings, bias=False)
    head.weight = embedding.weight
    return head


def he_conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """A convolution for BatchNorm to follow: no bias, the size kept, and He's weights for its fan-out."""
    with using(shapes_only=True):
        layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    values = blank(layer.weight.shape, order=(0, 2, 3, 1))
    layer.weight = nn.Parameter(nn.init.normal_(values, std=(2 * groups / (outputs * kernel**2)) ** 0.5))
    return layer


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, T, heads × D) as (B, heads, T, D)."""
    return x.reshape(*x.shape[:2], heads, -1).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
