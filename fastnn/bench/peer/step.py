"""The peer's training step, in its three modes: eager, compiled, and compiled inside one CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastnn.files import JsonObject

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_STEPS_BEFORE_CAPTURE = 3


def build_optimizer(model: nn.Module, settings: JsonObject, capturable: bool) -> torch.optim.Optimizer:
    """Fused. As in fastnn, norms and biases have no weight decay."""
    parameters = list(model.parameters())
    normed = {
        parameter for layer in model.modules() if isinstance(layer, nn.LayerNorm) for parameter in layer.parameters()
    }
    decays = {parameter: parameter.ndim > 1 and parameter not in normed for parameter in parameters}
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in parameters if decays[parameter]]},
        {"params": [parameter for parameter in parameters if not decays[parameter]], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]] if settings["weight_decay"] else [{"params": parameters}]
    arguments = {key: value for key, value in settings.items() if key != "type"}
    if settings["type"] == "sgd":  # it keeps no step count, so it can always be captured
        return torch.optim.SGD(groups, **arguments, fused=True)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[settings["type"]]
    return kind(groups, **{**arguments, "betas": tuple(settings["betas"])}, fused=True, capturable=capturable)


class PeerStep:
    """Forward, loss, backward, clipping and update, with nothing read on the host."""

    def __init__(self, model: nn.Module, spec: JsonObject, mode: str = "eager") -> None:
        self.device = torch.device(spec["device"])
        self.model = model.to(self.device).to(memory_format=torch.channels_last)
        self.optimizer = build_optimizer(self.model, spec["optimizer"], capturable=mode == "graph")
        self.half, self.clip_norm = _HALVES.get(spec["precision"]), spec["clip_norm"]
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.half == torch.float16)
        self.parameters = list(self.model.parameters())
        smoothing = spec["label_smoothing"]

        def loss_of(inputs: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten(), label_smoothing=smoothing)

        # Compiled with the model, the loss never writes float32 logits to memory.
        whole = not any(isinstance(layer, nn.RNNBase) for layer in model.modules())  # it leaves those to cuDNN
        self.loss_of = loss_of if mode == "eager" else torch.compile(loss_of, fullgraph=whole, dynamic=False)

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        self.optimizer.zero_grad(set_to_none=True)
        with torch.autocast(self.device.type, self.half or torch.bfloat16, enabled=self.half is not None):
            loss = self.loss_of(inputs, targets)
        self.scaler.scale(loss).backward()
        if self.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.clip_norm, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()

    def captured(self, inputs: Tensor, targets: Tensor) -> Callable[[], Tensor]:
        """The whole step as one CUDA graph. Compiling, autotuning and the optimizer's state must come before."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_STEPS_BEFORE_CAPTURE):
                self(inputs, targets)
        torch.cuda.current_stream().wait_stream(stream)
        self.optimizer.zero_grad(set_to_none=True)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            loss = self(inputs, targets)

        def replay() -> Tensor:
            graph.replay()
            return loss

        return replay


def tune_libraries(precision: str) -> None:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
