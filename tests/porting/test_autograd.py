"""Custom functions, hooks, `autograd.grad` and the switches for gradients."""

import operator
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastnn
from fastnn import autograd, nn
from fastnn.errors import ShapeError
from fastnn.step.compile import Compiled
from tests.ops.reference import assert_like_torch, normal


def cubed(package, slope=3):
    class Cubed(package.autograd.Function):
        @staticmethod
        def forward(x, scale, y):
            return scale * x**3, "text", x * y

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0], inputs[2])
            ctx.scale = inputs[1]

        @staticmethod
        def backward(ctx, first, _, second):
            x, y = ctx.saved_tensors
            return first * ctx.scale * slope * x**2 + second * y, None, second * x if ctx.needs_input_grad[2] else None

    return lambda x, y: Cubed.apply(x.sin(), 2.0, y)[::2]


def test_a_function_eagerly_and_compiled(device):
    def compiled(F, x, y):
        step = Compiled(cubed(fastnn))
        results = step(x, y)
        assert step.recordable
        return sum(results)  # a compiled function takes one backward pass

    def plain(F, x, y):
        return sum(cubed(F.package)(x, y))

    for function in (plain, compiled):
        assert_like_torch(function, (3, 4), (4,), theirs=plain, device=device)


def test_gradcheck_tells_a_right_backward_from_a_wrong_one():
    inputs = [fastnn.tensor(normal(3, seed=seed), requires_grad=True) for seed in (0, 1)]
    assert autograd.gradcheck(cubed(fastnn), inputs)
    with pytest.raises(RuntimeError, match="input 0 is off"):
        autograd.gradcheck(cubed(fastnn, slope=2), inputs)


@pytest.mark.parametrize(
    ("backward", "error"), [(lambda ctx, g: g, RuntimeError), (lambda ctx, g: (g[:2], None), ShapeError)]
)
def test_a_backward_that_returns_the_wrong_things_is_named(backward, error):
    members = {"forward": staticmethod(lambda ctx, x, n: x * n), "backward": staticmethod(backward)}
    with pytest.raises(error, match=r"Mine\.backward"):
        type("Mine", (autograd.Function,), members).apply(fastnn.ones(3, requires_grad=True), 2).sum().backward()


def test_hooks_see_the_whole_gradient_and_grad_leaves_no_trace():
    def hooked(F, x, w):
        with w.register_hook(lambda g: g.clamp(-1, 1)):
            h = (x * w).tanh()
            loss = (h * w).sum() + h.square().sum()
            h.register_hook(lambda g: g * g)
            h.retain_grad()
            loss.backward(retain_graph=True)
        kept = h.grad.clone(), w.grad.clone()
        return *kept, *F.autograd.grad([loss, h * x], [x, w], [None, x.detach()])

    assert_like_torch(hooked, (3, 4), (4,))


def test_grad_of_an_intermediate_value_and_of_an_unused_one():
    x, unused = fastnn.ones(2, requires_grad=True), fastnn.ones(1, requires_grad=True)
    h = x * 3
    found, nothing = autograd.grad(h.square().sum(), [h, unused], allow_unused=True, retain_graph=True)
    assert (found.tolist(), nothing, x.grad) == ([6, 6], None, None)
    with pytest.raises(RuntimeError, match="allow_unused"):
        autograd.grad(h.sum(), unused)
    with pytest.raises(NotImplementedError, match="gradients of gradients"):
        autograd.grad(h.sum(), x, create_graph=True)


def test_a_gradient_that_is_kept_outlives_the_next_pass(device):
    w = fastnn.ones(2, 2, device=device, requires_grad=True)
    optimizer, kept = fastnn.optim.SGD([w], 0.1), []
    for factor, keep in enumerate([lambda g: g, lambda g: g.detach().view(-1)[1:], lambda g: g.data.T] * 2, 1):
        optimizer.zero_grad()
        (w * factor).sum().backward()
        optimizer.step()
        kept.append(keep(w.grad))
    assert [each.mean().item() for each in kept] == [1, 2, 3, 4, 5, 6]
    assert w.grad.array is w.grad_buffer


def test_module_hooks_change_inputs_and_outputs_until_removed():
    model, x = nn.Identity(), fastnn.ones(1)
    model.register_forward_hook(lambda module, args, output: output + args[0])
    with model.register_forward_pre_hook(lambda module, args: args[0] * 3):
        first = model.register_forward_hook(
            lambda module, args, kwargs, output: output * 10, prepend=True, with_kwargs=True
        )
        assert model(x).item() == 33
    first.remove()
    assert model(x).item() == 2


def test_switches_as_calls_blocks_and_decorators():
    def tracks():
        return (fastnn.ones(1, requires_grad=True) * 2).requires_grad

    off = [fastnn.inference_mode, fastnn.inference_mode(), fastnn.no_grad, fastnn.set_grad_enabled(False)]
    assert [switch(tracks)() for switch in off] == [False] * 4 and tracks()
    with fastnn.set_grad_enabled(True):
        fastnn.set_grad_enabled(False)
        assert not tracks() and not fastnn.is_grad_enabled()
    assert tracks()


def test_a_scaler_skips_an_overflow_and_grows_again():
    w = fastnn.zeros(1, requires_grad=True)
    optimizer, scaler, rows = fastnn.optim.SGD([w], 1), fastnn.cuda.amp.GradScaler(8.0, growth_interval=2), []
    for slope in (1, np.inf, 1, 1):
        optimizer.zero_grad()
        scaler.scale((w * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        rows.append((w.item(), scaler.get_scale()))
    assert rows == [(-1, 8), (-1, 4), (-2, 4), (-3, 8)]


def test_autocast_on_the_cpu_says_that_it_stays_in_float32():
    with pytest.warns(UserWarning, match="float32"), fastnn.amp.autocast(fastnn.device("cpu").type):
        assert nn.Linear(2, 2)(fastnn.ones(2)).dtype == fastnn.float32


def test_a_device_equals_its_name(device):
    found = fastnn.ones(1, device=fastnn.device(device)).device
    assert (found, found.type, found.index) == {"cpu": ("cpu", "cpu", None), "cuda": ("cuda:0", "cuda", 0)}[device]


def test_a_decorated_generator_switches_only_while_it_runs():
    @fastnn.no_grad()
    def steps():
        yield fastnn.is_grad_enabled()
        yield fastnn.is_grad_enabled()

    assert [(inside, fastnn.is_grad_enabled()) for inside in steps()] == [(False, True)] * 2


def test_each_thread_has_its_own_modes():
    meeting = threading.Barrier(2, timeout=10)

    def tracks(enabled):
        with fastnn.set_grad_enabled(enabled):
            meeting.wait()
            result = fastnn.ones(1, requires_grad=True) * 2
            meeting.wait()
        return result.requires_grad

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(tracks, [True, False])) == [True, False]


def test_a_checkpointed_block_runs_again_and_gives_the_same_gradients():
    def run(call):
        fastnn.manual_seed(0)
        layer, x, calls = nn.Linear(4, 4), fastnn.randn(3, 4, requires_grad=True), []
        layer.weight.register_hook(lambda g: g * 2)
        captured = x.sin()

        def block(h, *, scale):
            calls.append(weakref.ref((hidden := nn.functional.dropout(layer(h))).array))
            return {"out": hidden.square() * scale + captured, "same": h, "count": 1}

        found = call(block, x.cos(), scale=2)
        is_kept = calls[0]() is not None
        (layer(found["out"]) * found["same"]).sum().backward()
        return (len(calls), is_kept), [each.grad for each in (x, layer.weight, layer.bias)]

    (plain, expected), (checkpointed, found) = run(operator.call), run(fastnn.utils.checkpoint.checkpoint)
    assert (plain, checkpointed) == ((1, True), (2, False))
    assert all(fastnn.allclose(*pair, atol=1e-6) for pair in zip(found, expected, strict=True))


def test_a_recorded_function_draws_the_numbers_that_it_does_eagerly():
    class Noisy(autograd.Function):
        forward = staticmethod(lambda ctx, x: x + fastnn.rand_like(x))
        backward = staticmethod(lambda ctx, g: g)

    def model(x):
        return (Noisy.apply(x + fastnn.rand_like(x)) + fastnn.rand_like(x),)

    def draws(function):
        fastnn.manual_seed(0)
        return function(fastnn.zeros(5, requires_grad=True))[0].tolist()

    assert draws(Compiled(model)) == draws(model)
