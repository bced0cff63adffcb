"""What the PyTorch peer needs to do the same work as an assembled step. It refuses what it would not match."""

from dataclasses import asdict
from typing import Any

from fastnn.errors import UserError
from fastnn.trainer.assemble import Parts

_ARCHITECTURES = ("convnet", "gpt", "resnet", "vit")


def describe_for_peer(parts: Parts) -> dict[str, Any]:
    """Plain values, since they go to another process."""
    config, info = parts.config, parts.dataset.info
    unmatched = {
        ("model",): config.model.name not in _ARCHITECTURES,
        ("model", "freeze"): config.model.freeze,
        ("data",): info.task == "regression",
        ("loss", "type"): config.loss.type not in ("auto", "cross_entropy"),
        ("optimizer", "type"): config.optimizer.type not in ("sgd", "adam", "adamw"),
        ("optimizer", "groups"): config.optimizer.groups,
        ("optimizer", "decay_all"): config.optimizer.decay_all,
        ("train", "accumulate"): config.train.accumulate > 1,
        ("train", "ema_decay"): config.train.ema_decay,
    }
    for key, differs in unmatched.items():
        if differs:
            raise UserError(
                f"--against torch has no equal of this `{'.'.join(key)}`. It trains the {', '.join(_ARCHITECTURES)} "
                "architectures whole, by cross-entropy, with sgd, adam or adamw: change the key, or drop --against",
                key,
            )
    return {
        "model": {"name": config.model.name, **config.model.options},
        "info": asdict(info),
        "optimizer": {"type": config.optimizer.type, **config.optimizer.arguments()},
        "batch_size": config.train.batch_size,
        "clip_norm": config.train.clip_norm,
        "label_smoothing": config.loss.label_smoothing,
        "device": parts.backend.device,
        "precision": parts.compute.precision,
    }
