"""LoRA (Hu et al., 2021): a model stays frozen, and each linear layer learns a low-rank term beside its weight."""

from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import BeforeValidator, Field

from fastnn import nn
from fastnn.config.base import Settings
from fastnn.core import arrays, dtypes
from fastnn.core.arrays import Destination
from fastnn.core.tensor import Tensor
from fastnn.errors import UserError
from fastnn.optim.patterns import matching
from fastnn.zoo.architectures.base import Count, Positive, Probability

Aliases = Callable[[str], Collection[str]]  # from the name of a layer to what its publisher calls it
_TARGETS = ("model", "lora", "targets")


def _as_list(value: object) -> object:
    """`all-linear` is PEFT's word for the default."""
    return None if value == "all-linear" else [value] if isinstance(value, str) else value


class LoraSettings(Settings):
    rank: Count = 16
    """The inner size of each layer's term."""
    alpha: Positive | None = None
    """The term is scaled by alpha / rank. Default: twice the rank."""
    dropout: Probability = 0.0
    """On the term's input."""
    targets: Annotated[Annotated[list[str], Field(min_length=1)] | None, BeforeValidator(_as_list)] = None
    """Ends of the names of the layers to adapt, in which `*` matches anything. Default: all but the head."""
    also_train: list[str] = []  # noqa: RUF012 - pydantic copies it
    """Parameters that train in full, named as in `freeze`. A classifier's head always does."""

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


class LoraLinear(nn.Linear):
    """The adapter's layers have PEFT's names."""

    lora_A: nn.Linear
    lora_B: nn.Linear
    lora_dropout: nn.Dropout
    scale: float

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.lora_B(self.lora_A(self.lora_dropout(x)) * self.scale)

    def merged_weight(self) -> Tensor:
        weight = self.weight.array
        merged = arrays.assign(arrays.empty_like(weight, dtypes.accumulator(weight.dtype)), weight)
        up, down = (arrays.cast(each.weight.array, merged.dtype) for each in (self.lora_B, self.lora_A))
        arrays.gemm(up, down, scale=self.scale, out=Destination(merged, add=True))
        return Tensor(arrays.cast(merged, weight.dtype))


def head_layers(model: nn.Module, from_zoo: bool) -> list[str]:
    """The last linear layer and, in the zoo's models, any others that lie outside the numbered blocks."""
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and ".lora_" not in name]
    outside = [name for name in names if from_zoo and not any(map(str.isdigit, name.split(".")))]
    return outside or names[-1:]


def add_adapters(
    model: nn.Module, settings: LoraSettings, head: Collection[str], trained: Collection[Tensor], aliases: Aliases
) -> None:
    """Freeze all but `trained`, and adapt the targets in place. The model computes what it did, until it learns."""
    named = {name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, nn.Parameter)}
    kept = {*trained, *(named[name] for name in matching(named, settings.also_train, ("model", "lora", "also_train")))}
    for parameter in named.values():
        parameter.requires_grad_(parameter in kept)
    targets = [layer for layer in _targets(model, settings.targets, head, aliases) if not layer.weight.requires_grad]
    if not targets:
        raise UserError("there is no linear layer to adapt, beside those that train in full: use `freeze`", _TARGETS)
    for layer in targets:
        layer.__class__ = LoraLinear  # so that whatever refers to the layer gets its adapter too
        assert isinstance(layer, LoraLinear)
        layer.lora_A = nn.Linear(layer.in_features, settings.rank, bias=False)
        layer.lora_B = nn.Linear(settings.rank, layer.out_features, bias=False)
        nn.init.zeros_(layer.lora_B.weight)
        layer.lora_dropout, layer.scale = nn.Dropout(settings.dropout), settings.scale


def _targets(model: nn.Module, patterns: list[str] | None, head: Collection[str], aliases: Aliases) -> list[nn.Linear]:
    layers = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}
    chosen = set() if patterns else layers.keys() - head
    for index, pattern in enumerate(patterns or ()):
        found = {name for name in layers for each in (name, *aliases(name)) if fnmatchcase(f".{each}", f"*.{pattern}")}
        if not found:
            endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(
                f"no linear layer is called {pattern!r}: this model has {endings or 'none'}", (*_TARGETS, index)
            )
        chosen |= found
    return [layer for name, layer in layers.items() if name in chosen]


def adapted_layers(model: nn.Module) -> Iterator[tuple[str, LoraLinear]]:
    return ((name, layer) for name, layer in model.named_modules() if isinstance(layer, LoraLinear))


def merge_adapters(model: nn.Module) -> None:
    """Make each adapted layer a plain one again, with its term in its weight. A tied weight gets untied."""
    for _, layer in list(adapted_layers(model)):
        layer.weight = nn.Parameter(layer.merged_weight(), layer.weight.requires_grad)
        del layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scale
        layer.__class__ = nn.Linear  # type: ignore[assignment]
