import numpy as np
import pytest
import torch

import fastnn
from fastnn.config import validate
from fastnn.errors import UserError
from fastnn.optim.settings import ScheduleSettings, rate_function

STEPS = 20


def from_block(steps=STEPS, total=STEPS, **block):
    rate = rate_function(validate(ScheduleSettings, block), 2.0, total)
    return [2.0 * rate(step) for step in range(steps)]


def from_scheduler(package, name, *arguments, **options):
    optimizer = package.optim.SGD([package.zeros(1, requires_grad=True)], 2.0)
    scheduler, rates = getattr(package.optim.lr_scheduler, name)(optimizer, *arguments, **options), []
    for _ in range(STEPS):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize(
    ("block", "name", "arguments", "options"),
    [
        ({"type": "cosine", "min_lr": 0.1}, "CosineAnnealingLR", (STEPS, 0.1), {}),
        ({"type": "linear", "min_lr": 0.5}, "LinearLR", (1.0, 0.25, STEPS), {}),
        ({"type": "step", "step_size": 6, "gamma": 0.5}, "StepLR", (6, 0.5), {}),
        ({"type": "one_cycle"}, "OneCycleLR", (2.0, STEPS), {}),
        ({"type": "one_cycle", "anneal_strategy": "linear"}, "OneCycleLR", (2.0, STEPS), {"anneal_strategy": "linear"}),
    ],
)
def test_blocks_give_pytorchs_rates_after_any_warm_up(block, name, arguments, options):
    expected = from_scheduler(torch, name, *arguments, **options)
    np.testing.assert_allclose(from_block(**block), expected)
    warm_up = [expected[0] * share for share in (0.25, 0.5, 0.75, 1)]
    np.testing.assert_allclose(from_block(STEPS + 4, STEPS + 4, warmup_steps=4, **block), warm_up + expected)


def test_warm_up_stable_decay():
    rates = from_block(12, 10, type="wsd", warmup_fraction=0.2, decay_fraction=0.5)
    assert rates == [1, 2, 2, 2, 2, 2, 2, 1.5, 1, 0.5, 0, 0]


@pytest.mark.parametrize("name", ["constant", "cosine", "linear", "wsd", "one_cycle"])
@pytest.mark.parametrize(("total", "warmup"), [(1, 0), (2, 0), (3, 3), (3, 10), (4, 0)])
def test_the_shortest_runs_have_sane_rates(name, total, warmup):
    rates = from_block(30, total, type=name, warmup_steps=warmup)
    assert rates[0] > 0 and all(0 <= rate <= 2 for rate in rates)


def test_a_floor_above_the_rate_is_refused():
    with pytest.raises(UserError, match=r"above optimizer\.lr") as caught:
        from_block(type="cosine", min_lr=3)
    assert caught.value.key == ("schedule", "min_lr")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LambdaLR", (lambda step: 1 / (1 + step),)),
        ("StepLR", (3,)),
        ("MultiStepLR", ([9, 4], 0.5)),
        ("ExponentialLR", (0.9,)),
        ("LinearLR", ()),
        ("CosineAnnealingLR", (15, 0.1)),
    ],
)
def test_schedulers_for_plain_loops(name, arguments):
    np.testing.assert_allclose(*(from_scheduler(package, name, *arguments) for package in (fastnn, torch)))


def warm_up_then_cosine(schedules, optimizer):
    parts = [schedules.LinearLR(optimizer, 0.1, total_iters=4), schedules.CosineAnnealingLR(optimizer, 16, 0.01)]
    return schedules.SequentialLR(optimizer, parts, [4])


def in_pytorchs_style(schedules, optimizer):
    class InverseRoot(schedules._LRScheduler):
        def __init__(self, optimizer, last_epoch=-1):
            self.shift = 2
            super().__init__(optimizer, last_epoch)

        def get_lr(self):
            return [lr / (self.last_epoch + self.shift) ** 0.5 for lr in self.base_lrs]

    return InverseRoot(optimizer)


@pytest.mark.parametrize(
    "make",
    [
        warm_up_then_cosine,
        in_pytorchs_style,
        lambda S, optimizer: S.ChainedScheduler([S.ConstantLR(optimizer), S.ExponentialLR(optimizer, 0.9)]),
        lambda S, optimizer: S.OneCycleLR(optimizer, [1.0, 3.0], epochs=4, steps_per_epoch=5),
        lambda S, optimizer: S.CosineAnnealingWarmRestarts(optimizer, 3, 2, 0.1),
        lambda S, optimizer: S.PolynomialLR(optimizer, 15, 2.0),
        lambda S, optimizer: S.LambdaLR(optimizer, [lambda step: step, lambda step: 0.9**step]),
        lambda S, optimizer: S.ReduceLROnPlateau(optimizer, patience=1, cooldown=1, factor=0.5, min_lr=0.2),
    ],
)
def test_schedulers_give_pytorchs_rates_and_momenta_across_a_resume(make, tmp_path):
    def start(package):
        groups = [{"params": package.zeros(1, requires_grad=True), "lr": lr} for lr in (2.0, 0.5)]
        return (optimizer := package.optim.Adam(groups)), make(package.optim.lr_scheduler, optimizer)

    def follow(package):
        (optimizer, scheduler), rows = start(package), []
        for step in range(STEPS):
            if step == 7 and package is fastnn:
                fastnn.save([optimizer.state_dict(), scheduler.state_dict()], tmp_path / "state")
                optimizer, scheduler = start(fastnn)
                for each, state in zip((optimizer, scheduler), fastnn.load(tmp_path / "state"), strict=True):
                    each.load_state_dict(state)
            rows.append([(group["lr"], group["betas"][0]) for group in optimizer.param_groups])
            optimizer.step()
            scheduler.step(*[abs(step - 3)] * ("Plateau" in type(scheduler).__name__))
        return rows

    np.testing.assert_allclose(follow(fastnn), follow(torch), atol=1e-12)


def test_a_scheduler_loads_the_state_of_the_first_release():
    scheduler = fastnn.optim.lr_scheduler.StepLR(fastnn.optim.SGD([fastnn.zeros(1, requires_grad=True)], 2.0), 3, 0.5)
    scheduler.load_state_dict({"last_epoch": 7})
    assert scheduler.get_last_lr() == [0.5]
