"""Whether a model's last layer gives what the loss takes."""

import logging

from fastnn.errors import UserError
from fastnn.zoo.layers import parse_layers
from fastnn.zoo.settings import ModelSettings

logger = logging.getLogger("fastnn")

# The layer that such a loss must follow, and the loss that needs none.
_NEEDS = {"nll": ("log_softmax", "cross_entropy"), "bce": ("sigmoid", "bce_with_logits")}
_TAKE_LOGITS = ("cross_entropy", "focal", "bce_with_logits", "dice", "kl_div")


def check_loss_fits_model(settings: ModelSettings, loss: str) -> None:
    """Call it once the model is built, so that the user's own layers are known."""
    if not (settings.layers or settings.from_zoo):
        return
    last = parse_layers(settings.layers, ("model", "layers"))[-1].name if settings.layers else "linear"
    if loss in _NEEDS and last == "linear":
        layer, other = _NEEDS[loss]
        raise UserError(
            f"{loss} must follow a {layer} layer, and this model gives logits: use {other}", ("loss", "type")
        )
    if loss in _TAKE_LOGITS and last in ("softmax", "sigmoid"):
        logger.warning("%s takes logits, so the last layer, %s, hinders training: remove it.", loss, last)
