"""`model.freeze` and `model.freeze_statistics`."""

from fastnn import nn
from fastnn.data.base import DataInfo
from fastnn.errors import UserError
from fastnn.optim.patterns import matching
from fastnn.zoo.head import head_parameters
from fastnn.zoo.lora import head_layers
from fastnn.zoo.settings import ModelSettings

_KEY = ("model", "freeze")


def freeze(model: nn.Module, settings: ModelSettings, info: DataInfo, fresh: set[nn.Parameter]) -> None:
    """`fresh` are the parameters that the pretrained weights left at their random start."""
    named = {name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, nn.Parameter)}
    frozen = {
        name for index, pattern in enumerate(settings.freeze) for name in matching(named, pattern, (*_KEY, index))
    }
    for name in frozen:
        named[name].requires_grad_(False)
    if frozen and not any(parameter.requires_grad for parameter in named.values()):
        # Whether the head is new plays no part, so that a resumed run needs no published weights to decide alike.
        head = head_parameters(model, info) if settings.pretrained or settings.pretrained_run else []
        if not head:
            raise UserError("every parameter is frozen, so there is nothing to train", _KEY)
        if settings.pretrained:  # a published family's head may have layers before the last
            head += [
                each for name in head_layers(model, from_zoo=True) for each in model.get_submodule(name).parameters()
            ]
        for parameter in head:
            parameter.requires_grad_(True)
    random = [name for name, each in named.items() if each in fresh and each.ndim > 1]
    if stuck := [name for name in random if name in frozen and not named[name].requires_grad]:
        raise UserError(f"{stuck[0]} is not pretrained, and would stay random: leave it out of the patterns", _KEY)
    _freeze_statistics(model, settings.freeze_statistics)


def _freeze_statistics(model: nn.Module, which: bool | list[str]) -> None:
    """A BatchNorm in evaluation mode uses its running statistics, and leaves them as they are."""
    key = ("model", "freeze_statistics")
    norms = {
        f"{name}.running_mean": module
        for name, module in model.named_modules()
        if getattr(module, "running_mean", None) is not None
    }
    if which is True and not norms:
        raise UserError("has no effect, since the model has no BatchNorm: leave it out", key)
    for pattern in ["*"] * which if isinstance(which, bool) else which:
        for name in matching(norms, pattern, key):
            norms[name].eval()
