import numpy as np
import pytest

import fastnn


def test_two_optimizers_take_turns_on_one_models_parameters():
    layer = fastnn.nn.Linear(2, 1)
    weight, bias = layer.weight.numpy(), layer.bias.numpy()
    whole, part = fastnn.optim.SGD(layer.parameters(), lr=1.0), fastnn.optim.SGD([layer.weight], lr=10.0)
    for optimizers in ([whole], [part], [part, whole]):
        layer.zero_grad()
        layer(fastnn.tensor([[1.0, 2.0]])).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    np.testing.assert_allclose(layer.weight.numpy(), weight - [22, 44], rtol=1e-6)
    np.testing.assert_allclose(layer.bias.numpy(), bias - 2, rtol=1e-6)
    layer.double()
    with pytest.raises(RuntimeError, match="then make the optimizer"):
        whole.step()
