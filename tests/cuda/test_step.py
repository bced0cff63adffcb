"""Whole training steps on the GPU: replay against eager, and against the CPU."""

import numpy as np
import pytest

import fastnn
from fastnn.errors import HostReadError
from tests.cuda.steps import make_step, train

pytestmark = pytest.mark.gpu

KINDS = ["cnn", "gpt"]


def losses(records):
    return [record.loss for record in records]


@pytest.mark.parametrize("kind", KINDS)
def test_replay_gives_the_bytes_of_eager_steps(kind):
    options = {"attention_dropout": 0.1, "accumulate": 2}
    replayed, weights = train(kind, "cuda", "bf16", **options)
    eager, eager_weights = train(kind, "cuda", "bf16", replay=False, **options)
    assert replayed == eager
    assert all(record.applied for record in eager)
    for name, values in weights.items():
        assert values.tobytes() == eager_weights[name].tobytes(), name


def test_backward_from_a_loss_on_the_cpu_waits_for_the_gpu():
    weight = fastnn.tensor([1.0, 2.0], device="cuda", requires_grad=True)
    (weight.square().cpu() * 3).sum().backward()
    assert weight.grad.tolist() == [6, 12]


@pytest.mark.parametrize("kind", KINDS)
def test_float32_follows_the_cpu(kind):
    (ours, weights), (right, right_weights) = train(kind, "cuda"), train(kind, "cpu")
    np.testing.assert_allclose([record[1:3] for record in ours], [record[1:3] for record in right], rtol=1e-4)
    for name, values in weights.items():
        np.testing.assert_allclose(values, right_weights[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "tf32"])
@pytest.mark.parametrize("kind", KINDS)
def test_lower_precisions_follow_the_cpu(kind, precision):
    np.testing.assert_allclose(losses(train(kind, "cuda", precision)[0]), losses(train(kind, "cpu")[0]), rtol=0.01)


def test_fp16_skips_an_overflow_and_halves_the_scale():
    from fastnn.ops.update import Control

    model, step = make_step("cnn", "cuda", "fp16")
    fastnn.Tensor(step.optimizer.slot(Control.LOSS_SCALE)).copy_(2.0**40)
    before = [parameter.numpy() for parameter in model.parameters()]
    for _ in range(3):
        step.run()
    assert [(record.applied, record.loss_scale) for record in step.collect()()] == [(False, 2**n) for n in (39, 38, 37)]
    assert all(np.array_equal(now.numpy(), then) for now, then in zip(model.parameters(), before, strict=True))


def test_memory_stays_flat():
    _, step = make_step("gpt", "cuda", "bf16")
    used = []
    for _ in range(12):
        step.run()
        used.append(fastnn.cuda.memory_allocated())
    assert max(used[2:]) <= used[1]


def test_a_host_read_in_a_replayed_step_raises():
    x = fastnn.tensor([1.0], device="cuda")
    with pytest.raises(HostReadError):
        x.backend.replayable(x.item)()


def test_profile_names_ops_and_counts_work():
    _, step = make_step("gpt", "cuda", "bf16")
    step.run()
    timings = step.backend.profile(step.work)
    (head,) = [each for each in timings if (each.op, each.kernel) == ("linear_cross_entropy", "gemm")]
    assert head.flops == 2 * 64 * 32 * 608
    assert all(each.seconds > 0 for each in timings)
