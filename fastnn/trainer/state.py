"""Between the device and a checkpoint's two tensor files."""

from collections.abc import Callable

import numpy as np

from fastnn.core import dtypes
from fastnn.core.tensor import Tensor
from fastnn.errors import UserError
from fastnn.ops.update import Control
from fastnn.tasks.own import OwnCriterion
from fastnn.trainer.assemble import TrainSetup
from fastnn.trainer.checkpoint import MODEL, OPTIMIZER, Checkpoint
from fastnn.zoo.base_model import own_state

# With a moving average, the model's file holds that, and the optimizer's file also holds these.
_TRAINED, _AVERAGE = "trained/", "average/"
_KEPT = "kept/"  # what the user's code holds outside `state_dict`, and may change as it trains

Files = dict[str, dict[str, np.ndarray]]


def _once_each(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied parameter keeps its first name."""
    first = {tensor: name for name, tensor in reversed(state.items())}
    return {name: tensor for name, tensor in state.items() if first[tensor] == name}


def _unlisted_tensors(parts: TrainSetup) -> dict[str, Tensor]:
    """Buffers with `persistent=False`, and a task's own tensors."""
    held = {} if parts.config.model.from_zoo else dict(parts.model.named_buffers())
    if isinstance(parts.task.criterion, OwnCriterion):
        held |= {f"task.{name}": tensor for name, tensor in parts.task.criterion.tensors()}
    listed = set(parts.model.state_dict().values())
    return _once_each({name: tensor for name, tensor in held.items() if tensor not in listed})


class LiveState:
    """All of a run's tensors that outlast a step."""

    def __init__(self, parts: TrainSetup) -> None:
        self.parts, flat = parts, parts.optimizer.flat
        names: dict[Tensor, str] = {parameter: name for name, parameter in parts.model.named_parameters()}
        self.parameter_names = [name for name, each in parts.model.named_parameters() if not each.in_base]
        weights, training = _once_each(own_state(parts.model)), parts.optimizer.state_tensors(names)
        # What lies in a flat buffer is fetched with it, and cut out on the host: (buffer, parameter number).
        self._places = {parameter: (0, index) for index, parameter in enumerate(flat.parameters)}
        for index, parameter in enumerate(flat.parameters):
            for row, kind in enumerate(parts.optimizer.rule.states):
                if (tensor := training.get(f"{names[parameter]}.{kind}")) is not None:
                    self._places[tensor] = (1 + row, index)
        if parts.ema:
            averages = parts.ema.state_tensors()
            training |= {_TRAINED + name: tensor for name, tensor in weights.items()}
            training |= {_AVERAGE + name: tensor for name, tensor in averages.items() if name not in weights}
            weights = {name: averages.get(name, tensor) for name, tensor in weights.items()}
        training |= {_KEPT + name: tensor for name, tensor in _unlisted_tensors(parts).items()}
        self.files = {MODEL: weights, OPTIMIZER: training}
        self.size = sum(each.numel() * each.dtype.itemsize for each in [*weights.values(), *training.values()])

    def snapshot(self) -> Callable[[], Files]:
        """Queues copies of the state as it is after the steps queued so far. The result waits, in any thread."""
        flat, later = self.parts.optimizer.flat, self.parts.backend.download_later
        values, states = later(flat.values), later(flat.states) if flat.states.size else tuple
        tensors = [tensor for file in self.files.values() for tensor in file.values()]
        loose = {tensor: self._read_later(tensor) for tensor in tensors if tensor not in self._places}
        host_state = self.parts.optimizer.host_state()

        def read() -> Files:
            buffers = [values(), *states()]

            def on_host(tensor: Tensor) -> np.ndarray:
                if tensor in loose:
                    return loose[tensor]()
                buffer, index = self._places[tensor]
                return flat.view(buffers[buffer], index)

            files = {file: {name: on_host(each) for name, each in own.items()} for file, own in self.files.items()}
            return {**files, OPTIMIZER: files[OPTIMIZER] | host_state}

        return read

    def _read_later(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """A frozen weight that the device holds in 16 bits is stored as the float32 that it stands for."""
        original = getattr(tensor, "original", None)
        read = self.parts.backend.download_later(tensor.array) if original is None else lambda: original
        return (lambda: read().astype(np.float32)) if tensor.dtype in dtypes.HALVES else read

    def restore(self, saved: "SavedState") -> None:
        """The model was built with `saved.weights`. A moving average that the checkpoint lacks starts now."""
        values = dict(saved.training)
        if saved.precision != "fp16" or self.parts.compute.precision != "fp16":  # the loss scale does not carry over
            control = values["control"] = np.array(values["control"])
            own = [Control.LOSS_SCALE, Control.GOOD_STEPS]
            control[own] = self.parts.backend.download(self.parts.optimizer.control)[own]
        for name, tensor in self.files[OPTIMIZER].items():
            if name.startswith(_TRAINED) or (name.startswith(_AVERAGE) and saved.averages is None):
                continue
            if name.startswith(_KEPT) and (name not in values or values[name].shape != tensor.shape):
                continue  # the code has changed since
            if name not in values or values[name].shape != tensor.shape:
                raise UserError(f"the checkpoint's optimizer has no state that fits {name}", ("optimizer",))
            tensor.copy_(values[name])
        self.parts.optimizer.load_host_state(values)
        if self.parts.ema and saved.averages is not None:
            for name, tensor in self.parts.ema.state_tensors().items():
                if name in saved.averages:
                    tensor.copy_(saved.averages[name])


class SavedState:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.precision, self.training, published = (
            checkpoint.precision,
            checkpoint.training_state(),
            checkpoint.weights(),
        )
        trained = {
            name.removeprefix(_TRAINED): each for name, each in self.training.items() if name.startswith(_TRAINED)
        }
        self.weights = trained or published
        self.averages = published if trained else None
