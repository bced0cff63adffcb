"""All that `train` does before its first step, and an account of what it found."""

from collections.abc import Iterator

from fastnn.core.modes import using
from fastnn.data.base import Dataset
from fastnn.errors import DeviceUnavailableError
from fastnn.terminal import aligned
from fastnn.trainer.assemble import assemble, choose_compute, choose_device, open_data, resolve
from fastnn.trainer.settings import RunConfig
from fastnn.zoo import build_model, describe_layers

_MOST_CLASSES_NAMED = 12


def preflight(config: RunConfig, show: int = 0) -> Iterator[str]:
    """Paragraphs, each as soon as it is known: the layers are worth seeing even if the model then proves too large."""
    try:
        backend = choose_device(config)
    except DeviceUnavailableError as error:
        raise DeviceUnavailableError(f"{error}. To check the rest here, add device=cpu", error.key) from error
    precision = choose_compute(config, backend).precision
    dataset = open_data(config)
    yield _data(config, dataset)
    yield from dataset.show(show) if show else ()
    yield _layers(resolve(config, dataset), dataset)
    setup = assemble(config, dataset, backend=backend)
    setup.batches.close()
    size, steps = config.train.batch_size, setup.total_steps
    yield (
        f"Run: {steps:,} steps of {size:,} samples ({steps / dataset.steps_per_epoch(size):,.1f} epochs) with "
        f"{config.optimizer.type} at {config.optimizer.lr:g}, on {backend.device} in {precision}"
    )


def _shape(shape: tuple[int, ...] | None) -> str:
    return "?" if shape is None else " × ".join(map(str, shape)) or "1"


def _data(config: RunConfig, dataset: Dataset) -> str:
    info = dataset.info
    unit = {"classification": "classes", "regression": "value(s) to predict"}.get(info.task, "tokens in the vocabulary")
    outputs = f"{info.outputs:,} {unit}"
    if names := dataset.preprocessor.class_names:
        shown = [name if name.isprintable() else ascii(name) for name in names[:_MOST_CLASSES_NAMED]]
        outputs += f": {', '.join(shown)}{', …' if len(names) > len(shown) else ''}"
    return (
        f"Data: {config.data.type}, {dataset.train_samples:,} training and {dataset.val_samples:,} validation "
        f"samples\n" + "\n".join(filter(None, [dataset.summary(), outputs]))
    )


def _layers(config: RunConfig, dataset: Dataset) -> str:
    with using(shapes_only=True):
        model = build_model(config.model, dataset.info, load_pretrained=False)
        layers = describe_layers(model, dataset.info)
    rows = [("layer", "output of one sample", "parameters"), ("input", _shape(dataset.info.input_shape), "")]
    rows += [(name, _shape(shape), f"{count:,}") for name, shape, count in layers]
    rows.append(("total", "", f"{sum(parameter.numel() for parameter in model.parameters()):,}"))
    if frozen := sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad):
        rows.append(("of which frozen", "", f"{frozen:,}"))
    return aligned(rows, right=[2])
