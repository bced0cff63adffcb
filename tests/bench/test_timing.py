import pytest

from fastnn.bench.timing import time_steps


class Device:
    """Queues work at no cost, and does it when waited for. The clock is its own, so nothing here is really timed."""

    def __init__(self, cost):
        self.cost, self.now, self.queued, self.done = cost, 0.0, 0, 0

    def step(self):
        self.queued += 1

    def synchronize(self):
        for _ in range(self.queued):
            self.now += self.cost(self.done)
            self.done += 1
        self.queued = 0
        self.now += 1e-5

    def time(self, seconds):
        return time_steps(self.step, self.synchronize, seconds, clock=lambda: self.now)


def test_queued_work_is_waited_for_and_the_wait_is_spread_thin():
    device = Device(lambda step: 2e-4)
    assert device.time(1).ms == pytest.approx(0.2, rel=1e-3)
    assert 1 < device.now < 1.5


def test_a_slow_start_and_a_stall_leave_the_median_alone():
    taken = Device(lambda step: 3.0 if step == 0 else 0.2 if step == 400 else 1e-3).time(1)
    assert taken.ms == pytest.approx(1, rel=1e-2)
    assert taken.ms_max > 2


def test_steps_longer_than_the_budget_still_give_a_median():
    taken = Device(lambda step: 2.0).time(0.1)
    assert (round(taken.ms), taken.steps) == (2000, 5)
