"""What every architecture declares, and the pieces that several are made of."""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fastnn import nn
from fastnn.config.base import Settings
from fastnn.core.modes import using
from fastnn.core.tensor import Tensor
from fastnn.data.base import DataInfo, TaskName
from fastnn.errors import UserError
from fastnn.nn.module import blank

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
    tasks: ClassVar[tuple[TaskName, ...]] = ("classification", "multi_label", "regression")

    def build(self, info: DataInfo) -> nn.Module:
        raise NotImplementedError


def require_divisible(settings: Architecture, whole: str, parts: str) -> None:
    total, count = getattr(settings, whole), getattr(settings, parts)
    if total % count:
        raise UserError(f"{whole} ({total}) must be a multiple of {parts} ({count})", ("model", parts))


def vocabulary_size(wanted: int | None, info: DataInfo) -> int:
    """A published table may have more rows than its tokenizer has tokens."""
    if wanted is not None and wanted < info.outputs:
        raise UserError(
            f"the model knows {wanted} tokens and the data has {info.outputs}: use the model's own tokenizer",
            ("model", "vocabulary"),
        )
    return wanted or info.outputs


# These make a layer without its default weights and then draw them once, which halves a large model's start.


def normal_parameter(*shape: int, std: float = 0.02) -> nn.Parameter:
    return nn.Parameter(nn.init.normal_(blank(shape), std=std))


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
