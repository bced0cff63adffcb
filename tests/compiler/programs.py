"""Seeded random programs: chains of what models do between their GEMMs."""

import math
import random

import numpy as np

import fastnn
import fastnn.nn.functional as F

SHAPES = [(4, 6, 8), (2, 16, 24), (3, 5, 7), (6, 8, 4, 4), (48, 16), (2, 3, 4, 16)]
LARGE_SHAPES = [(8, 64, 256), (16, 48, 12, 12), (520, 136), (4, 33, 1032), (2, 6, 96, 64)]


class Program:
    """`Program(seed)(x, y)` calls the same ops each time. The first call draws its weights."""

    def __init__(self, seed, shapes=SHAPES, length=10):
        self.seed, self.length, self.shape = seed, length, random.Random(seed).choice(shapes)
        self.weights = []

    def __call__(self, *values):
        self.choices, self.used, values = random.Random(self.seed), 0, list(values)
        for _ in range(self.length):
            x = values[-1] if self.choices.random() < 0.7 else self.choices.choice(values)
            other = self.choices.choice([each for each in values if each.shape == x.shape])
            values.append(self.choices.choice(STEPS)(self, x, other, self.choices.randrange(x.ndim)))
        return values[-1], values[-3] * 2, sum(each.square().mean() for each in values[2::3])

    def weight(self, like, *shape):
        if self.used == len(self.weights):
            values = np.random.default_rng([self.seed, self.used]).normal(size=shape).astype(fastnn.bfloat16)
            dtype = fastnn.float64 if like.dtype == fastnn.float64 else fastnn.float32
            self.weights.append(fastnn.tensor(values, dtype, like.device, requires_grad=True))
        self.used += 1
        return self.weights[self.used - 1]


def smooth(program, x, other, axis):
    return program.choices.choice([F.silu, F.gelu, fastnn.tanh, F.softplus, lambda x: x / (1 + x**2)])(x)


def gate(program, x, other, axis):
    return F.relu(x).square() / 3 + x.sigmoid() * other


def add(program, x, other, axis):
    return x + 0.5 * other


def scale(program, x, other, axis):
    return x * program.weight(x, *(size if program.choices.random() < 0.5 else 1 for size in x.shape)).to(x.dtype)


def center(program, x, other, axis):
    axes = sorted({axis, program.choices.randrange(x.ndim)})
    return x - other.mean(axes, keepdim=True)


def total(program, x, other, axis):
    return x * fastnn.rsqrt(other.square().mean() + 1)


def softmax(program, x, other, axis):
    return x.softmax(axis) * 4 if program.choices.random() < 0.5 else x.log_softmax(axis) / 4


def norm(program, x, other, axis):
    width, channels = x.shape[-1], x.shape[1]
    match program.choices.randrange(4):
        case 0:
            return F.layer_norm(x, width, program.weight(x, width), program.weight(x, width), eps=0.1)
        case 1:
            return F.batch_norm(x, None, None, program.weight(x, channels), None, training=True, eps=0.1)
        case 2:
            return F.group_norm(x, math.gcd(channels, 4), None, program.weight(x, channels), eps=0.1)
    return x * fastnn.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.1)


def transpose(program, x, other, axis):
    return x.transpose(axis, -1)


def reshape(program, x, other, axis):
    return x.reshape(program.choices.sample(x.shape, x.ndim))


def rotate(program, x, other, axis):
    cut = program.choices.choice([x.shape[axis] // 2, program.choices.randrange(x.shape[axis])])
    first, second = x.split([cut, x.shape[axis] - cut], axis)
    return fastnn.cat([-second, first.sin()], axis) + other


def shift(program, x, other, axis):
    match program.choices.randrange(3):
        case 0:
            return x.roll(program.choices.randrange(1, 9), axis) + other
        case 1:
            return x.flip(axis) * other.cos()
    return F.pad(x, (1, 0), value=0.5)[..., :-1] + x


def resample(program, x, other, axis):
    picked = x[(slice(None),) * axis + (slice(None, None, 2),)]
    return picked.repeat_interleave(2, axis).narrow(axis, 0, x.shape[axis]) - other


def drop(program, x, other, axis):
    return F.dropout(x, 0.25) + other


def mask(program, x, other, axis):
    return x.masked_fill(fastnn.arange(x.shape[-1], device=x.device) % 3 == 0, 0.25)


def overwrite(program, x, other, axis):
    result = x * 1
    result.narrow(axis, 0, 1).copy_(other.narrow(axis, -1, 1))
    return result


def linear(program, x, other, axis):
    width = x.shape[-1]
    first, second = (F.linear(x, program.weight(x, width, width), program.weight(x, width)) for _ in range(2))
    return first / width**0.5 * (second / width**0.5).tanh()


STEPS = [smooth, gate, add, scale, center, total, softmax, norm, norm, transpose, reshape, rotate, shift]
STEPS += [resample, drop, mask, overwrite, linear]


def results(program, run, device, dtype):
    """The outputs of `run(x, y)`, and every gradient."""
    generator = np.random.default_rng(program.seed)

    def draw(shape, dtype, **options):
        return fastnn.tensor(generator.normal(size=shape).astype(fastnn.bfloat16), dtype, device, **options)

    fastnn.manual_seed(program.seed)
    inputs = [draw(program.shape, dtype, requires_grad=True) for _ in range(2)]
    with fastnn.autocast(enabled=dtype == fastnn.bfloat16):
        outputs = run(*inputs)
    sum((each.to(fastnn.float64) * draw(each.shape, fastnn.float64)).sum() for each in outputs).backward()
    gradients = [each.grad for each in (*inputs, *program.weights)]
    for weight in program.weights:
        weight.grad = None
    return [None if each is None else each.numpy().astype(float) for each in (*outputs, *gradients)]


def assert_close(ours, right, tolerance, unfused=None):
    scale = max(np.linalg.norm(each) / each.size**0.5 for each in right if each is not None)
    for place, (own, expected) in enumerate(zip(ours, right, strict=True)):
        assert (own is None) == (expected is None), f"result {place}"
        if expected is not None:
            allowed = tolerance * max(np.linalg.norm(expected), 0.1 * scale * expected.size**0.5)
            allowed += 0 if unfused is None else 2 * np.linalg.norm(unfused[place] - expected)
            assert np.linalg.norm(own - expected) <= allowed, f"result {place}"


def schedules_of(compiled):
    return [schedule for each in compiled._kernels.values() for schedule, _ in each.schedules.values()]
