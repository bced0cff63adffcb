"""`fastnn.compile` computes what the plain loop does."""

import copy

import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.step.function import CompiledFunction
from tests.compiler.conftest import interpreted  # noqa: F401

pytestmark = pytest.mark.usefixtures("interpreted")


class Net(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.3))
        self.head, self.temperature = nn.Linear(16, 4), 1.0

    def forward(self, x):
        hidden = self.body(x)
        self.penalty = hidden.square().mean()
        return self.head(hidden) / self.temperature


def batches(device, sizes=(8, 8, 5, 8, 8, 5)):
    generator = np.random.default_rng(0)
    for size in sizes:
        yield (
            fastnn.tensor(each, device=device)
            for each in (generator.normal(size=(size, 6)), generator.integers(4, size=size))
        )


def train(device, make_step):
    """All that each step returned, and the model's state."""
    fastnn.manual_seed(0)
    model = Net().double().to(device)
    optimizer = fastnn.optim.AdamW(model.parameters(), 0.05, eps=1e-4)
    step, scheduler, results = make_step(model, optimizer), fastnn.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), []
    for number, (x, y) in enumerate(batches(device)):
        model.temperature = 1.0 + number // 4
        results += [*step(x, y), model.head.weight.grad]
        scheduler.step()
    return [each.numpy() for each in (*results, *model.state_dict().values())]


def plain_step(model, optimizer):
    def step(x, y):
        logits = model(x)
        loss = F.cross_entropy(logits, y) + model.penalty
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss, norm, (logits.argmax(1) == y).sum()

    return step


WAYS = {
    "model": lambda model, optimizer: plain_step(fastnn.compile(model), optimizer),
    "step": lambda model, optimizer: fastnn.compile(plain_step(model, optimizer)),
    "both": lambda model, optimizer: fastnn.compile(recompute=True)(plain_step(fastnn.compile(model), optimizer)),
}


def assert_same(ours, right):
    for own, expected in zip(ours, right, strict=True):
        np.testing.assert_allclose(own, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("way", WAYS)
def test_training_with_new_shapes_rates_attributes_and_dropout(way, device, caplog):
    assert_same(train(device, WAYS[way]), train(device, plain_step))
    assert not caplog.text


def test_a_step_is_recorded_once_for_each_shape(device):
    """And once more for the very first call, which finds no gradients and no `penalty`."""
    model = Net().double().to(device)
    compiled = CompiledFunction(plain_step(model, fastnn.optim.SGD(model.parameters(), 0.1)), recompute=False)
    for x, y in batches(device, [8] * 6 + [5] * 3):
        compiled(x, y)
    assert sorted(map(len, compiled.variants.values())) == [1, 2] and not compiled.is_eager


def test_gradients_add_up_over_calls_and_an_argument_changes_in_place(device):
    results = []
    for wrap in (lambda function: function, fastnn.compile):
        fastnn.manual_seed(0)
        model = Net().double().to(device)
        learn = wrap(lambda x, y, model=model: F.cross_entropy(model(x.mul_(2)), y).backward())
        data = [tuple(batch) for batch in batches(device)]
        for x, y in data:
            learn(x, y)
        results.append([each.numpy() for each in (data[-1][0], *(each.grad for each in model.parameters()))])
    assert_same(*results)


def test_a_compiled_module_shares_its_state_and_follows_its_mode():
    model, x = Net(), fastnn.randn(8, 6)
    compiled = fastnn.compile(model)
    assert isinstance(compiled, Net) and compiled.state_dict().keys() == model.state_dict().keys()
    assert not fastnn.allclose(compiled(x), compiled(x))
    model.eval()
    twin = copy.deepcopy(compiled)
    model.head.bias.data = model.head.bias.data + 1
    assert fastnn.allclose(compiled(x), model(x), atol=1e-6) and fastnn.allclose(twin(x) + 1, model(x), atol=1e-6)


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        (lambda state, loss: state.update(steps=state["steps"] + 1), "changes the number"),
        (lambda state, loss: state["losses"].append(loss), "at every call"),
        (lambda state, loss: state.update(total=state["total"] + loss.detach()), "keeps a tensor"),
        (lambda state, loss: state.update(last=loss.item()), "read on the host"),
    ],
)
def test_state_in_python_makes_it_eager_with_a_line(habit, reason, caplog):
    states = []

    def make_step(wrap, model, optimizer):
        step, state = plain_step(model, optimizer), {"steps": 0, "losses": [], "total": fastnn.zeros(())}
        states.append(state)

        def with_habit(x, y):
            habit(state, (results := step(x, y))[0])
            return results

        return wrap(with_habit)

    right = train("cpu", lambda *parts: make_step(lambda function: function, *parts))
    assert_same(train("cpu", lambda *parts: make_step(fastnn.compile, *parts)), right)
    assert repr(states[0]) == repr(states[1])
    assert caplog.text.count("runs eagerly") == 1 and reason in caplog.text


def test_a_function_that_gets_no_tensor_says_once_that_it_is_eager(caplog):
    doubled = fastnn.compile(lambda values: fastnn.tensor(values) * 2)
    assert [doubled(np.full(1, value)).item() for value in (1, 2)] == [2, 4]
    assert caplog.text.count("none of its arguments is a tensor") == 1


class Momentum(fastnn.optim.Optimizer):
    @fastnn.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if not (state := self.state[parameter]):
                state.update(velocity=fastnn.zeros_like(parameter), steps=0)
            state["steps"] += self.defaults["counts"]
            parameter.sub_(state["velocity"].lerp_(parameter.grad, 0.5), alpha=0.1 / (1 + state["steps"]))


@pytest.mark.parametrize("counts", [False, True])
def test_an_optimizer_of_ones_own_is_compiled_unless_it_counts_in_python(counts, caplog):
    def results(wrap):
        return train("cpu", lambda model, _: wrap(plain_step(model, Momentum(model.parameters(), {"counts": counts}))))

    assert_same(results(fastnn.compile), results(lambda step: step))
    assert caplog.text.count("runs eagerly") == counts


def test_a_cache_that_fills_once_is_then_compiled(caplog):
    cache = {}

    def shifted(x):
        if not cache:
            cache.update(size=len(x), first=x.clone())
        return x - cache["first"]

    compiled = CompiledFunction(shifted, recompute=False)
    assert [compiled(fastnn.full((3,), float(value))).sum().item() for value in range(1, 5)] == [0, 3, 6, 9]
    assert not compiled.is_eager and not caplog.text


def test_what_rewrites_skipped_one_after_another_can_still_be_returned():
    results = []
    for wrap in (lambda function: function, fastnn.compile):
        fastnn.manual_seed(0)
        weight, bias = fastnn.randn(5, 4, requires_grad=True), fastnn.randn(5, requires_grad=True)

        def step(x, y, weight=weight, bias=bias):
            turned = weight.T
            plain = x @ turned
            F.cross_entropy(plain + bias, y).backward()
            return turned * 2, plain * 2

        outputs = wrap(step)(fastnn.randn(6, 4), fastnn.arange(6) % 5)
        results.append([each.detach().numpy() for each in (*outputs, weight.grad, bias.grad)])
    for eager, compiled in zip(*results, strict=True):
        np.testing.assert_allclose(compiled, eager, rtol=1e-5, atol=1e-6)
