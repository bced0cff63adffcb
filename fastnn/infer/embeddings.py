"""What a model's head is given for each input."""

from dataclasses import replace

import numpy as np

from fastnn.core import dtypes
from fastnn.core.modes import no_grad
from fastnn.core.tensor import Tensor, tensor
from fastnn.data.base import Fields
from fastnn.errors import HostReadError, UserError
from fastnn.step.trace import is_symbolic, trace
from fastnn.tasks import Task
from fastnn.trainer.source import Trained
from fastnn.zoo.architectures.bert import Bert


def embeddings_of(trained: Trained, task: Task, fields: Fields) -> np.ndarray:
    """(N, features), float32: the input of the last layer that has a matrix of weights.

    Of a text that the head reads at every position, it is the mean over the tokens; of an image, over the pixels.
    """
    batch = [tensor(each, device=trained.backend.device) for each in fields.values()]
    with trained.compute.active(), no_grad():
        if trained.pooling and isinstance(trained.model, Bert):
            states = trained.model.hidden(batch[0]).to(dtypes.float32).numpy()
            return trained.pooling(states, fields["input"] != trained.info.pad_id)
        try:
            program = trace(
                lambda *each: task.criterion.outputs(trained.model, dict(zip(fields, each, strict=True))), *batch
            )
        except HostReadError as error:
            raise UserError(f"embeddings are found in a recording of the model, and there is none: {error}") from None
        matrices: set[Tensor] = {each for each in trained.model.parameters() if each.ndim > 1}
        head = None
        for node in program.nodes:
            operands = [value for value in node.inputs if isinstance(value, Tensor)]
            features = [value for value in operands if is_symbolic(value) and value not in matrices]
            if matrices.intersection(operands) and not features:  # such as a weight's transpose
                matrices.update(node.outputs)
            elif matrices.intersection(operands) and dtypes.is_float(features[0].dtype):
                head = features[0]
        if head is None:
            raise UserError("this model ends in no linear layer or convolution, whose input would be the embedding")
        values = replace(program, outputs=[head])(*batch)[0].to(dtypes.float32).numpy()
    if values.ndim == 4:
        return values.mean((2, 3))
    return values.reshape(len(batch[0]), -1, values.shape[-1]).mean(1)
