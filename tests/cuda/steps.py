"""Small training steps on fixed random data, for the GPU tests."""

import numpy as np

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.bench.measure import assemble_source
from fastnn.core import fp8
from fastnn.core.arrays import Destination
from fastnn.core.backend import get_backend
from fastnn.core.op import Spec
from fastnn.core.random import Noise
from fastnn.core.tensor import apply
from fastnn.ops.augment_policy import apply_policy, rotation
from fastnn.ops.clock import StepTable
from fastnn.ops.crops import resize_crops
from fastnn.ops.cross_entropy import CrossEntropy
from fastnn.ops.sampling import Sampling, choose_tokens
from fastnn.step.options import Compute
from fastnn.step.train import TrainStep


class Transformer(nn.Module):
    def __init__(self, dropout):
        self.dropout = dropout
        self.tokens = nn.Embedding(601, 32)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(3))
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU("tanh"), nn.Linear(64, 32), nn.Dropout(0.1))

    def forward(self, ids):
        x = self.tokens(ids)
        heads = [part.view(*ids.shape, 2, 16).transpose(1, 2) for part in self.qkv(self.norms[0](x)).chunk(3, 2)]
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.mlp(self.norms[1](x))
        return F.linear(self.norms[2](x), self.tokens.weight)


def convnet():
    def unit(channels):
        return nn.Conv2d(channels, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)

    return nn.Sequential(
        *unit(3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Residual(*unit(16)), nn.ReLU(),
        nn.Residual(*unit(16), nn.ReLU(), *unit(16)), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 10),
    )  # fmt: skip


class FixedBatches:
    """Two batches, in turn."""

    first_sample = 0

    def __init__(self, device, *columns):
        self.specs = {
            name: Spec(column.shape[1:], column.dtype)
            for name, column in zip(("input", "target"), columns, strict=False)
        }
        self.tables = [StepTable(get_backend(device), lambda step, c=c: c[step % 2], window=4) for c in columns]

    def prepare(self, step):
        for table in self.tables:
            table.prepare(step)

    def batch(self, key):
        return {name: fastnn.Tensor(table.read(key)) for name, table in zip(self.specs, self.tables, strict=True)}


def make_step(kind, device, precision="fp32", attention_dropout=0.0, accumulate=1, optimizer=None, **compute):
    fastnn.manual_seed(0)
    generator = np.random.default_rng(0)
    if kind == "cnn":
        model = convnet().to(device)
        data = generator.normal(size=(2, 8, 3, 8, 8)).astype(np.float32), generator.integers(10, size=(2, 8))
        optimizer = (optimizer or fastnn.optim.SGD)(model.parameters(), **({} if optimizer else SGD_SETTINGS))
    else:
        model = Transformer(attention_dropout).to(device)
        data = generator.integers(40, size=(2, 2, 4, 16))
        optimizer = fastnn.optim.AdamW(model.parameters(), lr=0.003, eps=1e-5)
    step = TrainStep(
        lambda x, y: apply(CrossEntropy(), model(x), y),
        optimizer,
        FixedBatches(device, *data),
        Compute(precision, **compute),
        rate=lambda step: 1 - step / 20,
        clip_norm=1.0,
        accumulate=accumulate,
    )
    return model, step


SGD_SETTINGS = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}


def train(*arguments, steps=6, **options):
    """The records, and the model's state."""
    model, step = make_step(*arguments, **options)
    for _ in range(steps):
        step.run()
    return step.collect()(), {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def touch_the_other_kernels():
    """Launch the kernels that belong to no op."""
    for kind in fp8.FORMATS.values():
        fp8.quantized(get_backend("cuda").empty((16, 16), fastnn.bfloat16), kind, transposed=True)
    _, step = make_step("gpt", "cuda", "bf16", attention_dropout=0.1)
    step.run(eagerly=True)
    step.backend.profile(step.work)
    logits = F.linear(*(fastnn.tensor(np.zeros((2, 64)), fastnn.bfloat16, "cuda"),) * 2).array
    draw, seen = step.backend.upload(np.zeros(())), step.backend.upload(np.zeros((2, 2), bool))
    choose_tokens(logits, Sampling(), draw, Destination(seen))
    assemble_source("cnn-small", True, ["device=cuda", "train.batch_size=2"]).step.run(eagerly=True)
    pixels, masks = (step.backend.empty(shape, dtype) for shape, dtype in [((1, 2, 2, 3), "f4"), ((1, 2, 2), "i8")])
    apply_policy(pixels, masks, step.backend.upload(rotation(1)), Noise(step.key, 0, 0, (1,)), 0, 0.0)
    packed, crops = step.backend.upload(np.zeros(3, np.uint8)), step.backend.upload(np.array([[0, 1, 1, 3]]))
    resize_crops(packed, crops, "bicubic", step.backend.empty((1, 2, 2, 3), np.uint8))
    for each in vars(fastnn.optim).values():
        if isinstance(each, type) and issubclass(each, fastnn.optim.FusedOptimizer) and "rule" in vars(each):
            make_step("cnn", "cuda", "bf16", optimizer=each)[1].run(eagerly=True)
