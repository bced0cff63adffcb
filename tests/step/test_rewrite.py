import numpy as np
import pytest

import fastnn
import fastnn.nn.functional as F
from fastnn import nn
from fastnn.step.rewrite import count_fusions, rewrite
from fastnn.step.trace import trace


class Block(nn.Module):
    """Written as a user would, in nanoGPT's manner."""

    def __init__(self):
        self.norm1, self.norm2, self.norm3 = nn.LayerNorm(16), nn.LayerNorm(16), nn.LayerNorm(16)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU("tanh"), nn.Linear(32, 16), nn.Dropout(0.2))
        self.head = nn.Linear(16, 5)

    def heads(self, packed):
        return [part.view(2, 6, 2, 8).transpose(1, 2) for part in packed.split(16, dim=2)]

    def forward(self, x):
        mixed = F.scaled_dot_product_attention(*self.heads(self.qkv(self.norm1(x))), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(2, 6, 16))
        x = self.mlp(self.norm2(x)) + x
        return self.head(self.norm3(x)).view(-1, 5)


class TimmBlock(Block):
    def heads(self, packed):
        return packed.reshape(2, 6, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)


class InterleavedBlock(Block):
    def heads(self, packed):
        return packed.reshape(2, 6, 2, 3, 8).permute(3, 0, 2, 1, 4).unbind(0)


class SharedNorm(nn.Module):
    """Fusing the first call would move it past the second, and reorder the running statistics."""

    def __init__(self):
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 5)

    def forward(self, x):
        first = self.norm(x)
        second = self.norm(x * 3).tanh()
        return self.head((first + second).tanh()).tanh()


class SharedTwins(SharedNorm):
    """The two calls fuse, and must move the running statistics in their order."""

    def forward(self, x):
        first, second = self.norm(x), self.norm(x * 3)
        return self.head((second + first).relu()).tanh()


class Projection(nn.Module):
    """A residual block with BatchNorm on its shortcut, whose result is read twice."""

    def __init__(self):
        self.branch, self.shortcut = (nn.Sequential(nn.Conv2d(4, 5, 3), nn.BatchNorm2d(5)) for _ in range(2))

    def forward(self, x):
        x = (self.branch(x) + self.shortcut(x)).relu()
        return (x + x.tanh()).mean((2, 3))


class Tied(nn.Module):
    def __init__(self, head):
        self.table, self.head = nn.Embedding(5, 4), head

    def forward(self, x):
        return self.head(x * self.table.weight[:3], self.table.weight).flatten(0, 1)


def capped():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU6(), nn.BatchNorm1d(5), nn.Hardtanh(0, 1))


def convnet():
    def unit():
        return nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    return nn.Sequential(
        *unit(), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        nn.Residual(*unit(), nn.ReLU(), *unit()), nn.ReLU(),
        nn.Residual(*unit()), nn.ReLU(),
        *unit(), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(), nn.Linear(16, 5),
    )  # fmt: skip


HEAD = {"linear_cross_entropy": 1}


@pytest.mark.parametrize(
    ("build", "shape", "targets", "fusions"),
    [
        (Block, (2, 6, 16), 12, HEAD),
        (TimmBlock, (2, 6, 16), 12, HEAD),
        (InterleavedBlock, (2, 6, 16), 12, HEAD),
        (convnet, (3, 4, 8, 8), 3, {"pooled_norm": 2, **HEAD}),
        (SharedNorm, (6, 4), 6, HEAD),
        (SharedTwins, (6, 4), 6, HEAD),
        (Projection, (3, 4, 5, 5), 3, {}),
        (capped, (6, 4), 6, {}),
        (lambda: Tied(lambda x, weight: x @ weight.T), (2, 3, 4), 6, HEAD),
        (lambda: Tied(lambda x, weight: weight.sum(1) + x @ weight.T), (2, 3, 4), 6, HEAD),
        (lambda: Tied(lambda x, weight: fastnn.einsum("btd,vd->btv", x, weight)), (2, 3, 4), 6, HEAD),
    ],
)
def test_fusion_changes_no_result(build, shape, targets, fusions):
    generator = np.random.default_rng(0)
    x, y = fastnn.tensor(generator.normal(size=shape)), fastnn.tensor(generator.integers(5, size=targets))
    results = []
    for fused in (False, True):
        fastnn.manual_seed(1)
        model = build().double()

        def loss_of(x, y, model=model):
            return (F.cross_entropy(model(x), y),)

        if fused:
            loss_of = rewrite(trace(loss_of, x, y))
            assert count_fusions(loss_of) == fusions
        (loss,) = loss_of(x, y)
        loss.backward()
        results.append([loss, *(parameter.grad for parameter in model.parameters()), *model.buffers()])
    for plain, fused in zip(*results, strict=True):
        np.testing.assert_allclose(fused.numpy(), plain.numpy(), rtol=1e-9, atol=1e-12)


class Written(nn.Module):
    """Attention in matmuls and a softmax. `score` is what happens between the first matmul and the softmax."""

    def __init__(self, score):
        self.score, self.drop = score, nn.Dropout(0.3)
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))
        self.bias = nn.Parameter(fastnn.randn(2, 6, 6))
        self.register_buffer("allowed", fastnn.ones(6, 6).tril())

    def forward(self, x, padding):
        q, k, v = (layer(x).view(-1, 6, 2, 4).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.drop(self.score(self, q @ k.transpose(2, 3), padding[:, None, None]).softmax(-1)) @ v


def by_window(self, scores, padding):
    return (scores.view(-1, 2, 2, 6, 6) + self.bias[:, None]).view(scores.shape)


def future():
    return fastnn.ones(6, 6).triu(1).bool()


@pytest.mark.parametrize(
    ("score", "attention"),
    [
        (lambda self, scores, padding: scores / 2, {"causal": False, "scale": 0.5}),
        (lambda self, scores, padding: (3 * scores).masked_fill(self.allowed == 0, -np.inf), {"causal": True}),
        (lambda self, scores, padding: scores.masked_fill(future(), -1e9), {"causal": True}),
        (lambda self, scores, padding: (scores - self.bias) * 0.5, {"causal": False}),
        (lambda self, scores, padding: (scores + self.bias).masked_fill(padding, -1e9), {"causal": False}),
        (lambda self, scores, padding: fastnn.where(~padding & ~future(), scores, -1e4), {"causal": False}),
        (by_window, {"causal": False}),
        (lambda self, scores, padding: scores.tanh(), None),
        (lambda self, scores, padding: scores.masked_fill(padding, -1.0), None),
    ],
)
def test_attention_that_is_written_out_is_recognised(score, attention):
    generator, model = np.random.default_rng(0), Written(score).double()
    x, seed = fastnn.tensor(generator.normal(size=(32, 6, 8))), fastnn.tensor(generator.normal(size=(32, 2, 6, 4)))
    padding = fastnn.tensor(np.arange(6) >= np.arange(32)[:, None] % 7)  # some samples are nothing but padding
    fastnn.manual_seed(1)
    program = rewrite(trace(model, x, padding), constant_buffers=True)
    found = [vars(node.op) for node in program.nodes if node.op.name == "attention"]
    assert [{key: each[key] for key in attention} for each in found] == [attention] * bool(attention)
    assert count_fusions(program) == {"joined_linear": 1}
    results = []
    for run in (lambda *inputs: (model(*inputs),), program):
        fastnn.manual_seed(1)
        model.zero_grad()
        (y,) = run(x, padding)
        y.backward(seed)
        results.append([each.numpy() for each in (y, *(each.grad for each in model.parameters())) if each is not None])
    for plain, rewritten in zip(*results, strict=True):
        np.testing.assert_allclose(rewritten, plain, rtol=1e-9, atol=1e-11)


def shifted(q, k, v, peak):
    scores = q @ k.mT
    return (scores - peak(scores)).softmax(-1) @ v


def multi_query(q, k, v):
    scores = fastnn.einsum("bhid,bjd->bhij", q, k[:, 0]).masked_fill(future(), -1e20)
    return fastnn.einsum("bhij,bjd->bhid", F.dropout(scores.softmax(-1), 0.2), v[:, 0])


def grouped(q, k, v):
    scores = q.view(3, 2, 2, 6, 8) @ k[:, :2, None].mT + q[0, :2, :, :6]
    return scores.softmax(-1) @ v[:, :2, None]


SPELLINGS = {
    "multi_query": (multi_query, True),
    "grouped": (grouped, True),
    "broadcast_heads": (lambda q, k, v: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1], True),
    "shared_keys": (lambda q, k, v: (q @ k[0].mT).softmax(-1) @ v[0], True),
    "one_memory": (lambda q, k, v: (q @ k[0, 0].mT).softmax(-1) @ v[0, 0], True),
    "latents": (lambda q, k, v: (q[0, 0, :3] @ k.mT).softmax(-1) @ v, True),
    "transposed": (lambda q, k, v: v[:, 0].mT @ (q[:, 0] @ k[:, 0].mT).softmax(2).permute(0, 2, 1), True),
    "baddbmm": (lambda q, k, v: fastnn.baddbmm(q[0, 0, :, :6], q[0], k[0].mT, alpha=0.3).softmax(-1) @ v[0], True),
    "learned_scale": (lambda q, k, v: (q @ k.mT * q[0, :, :1, :1] / v[0, 0, 0, 0].exp()).softmax(-1) @ v, True),
    "shifted": (lambda *qkv: shifted(*qkv, lambda scores: scores.amax(-1, keepdim=True).detach()), True),
    "shifted_by_max": (lambda *qkv: shifted(*qkv, lambda scores: scores.max(-1, keepdim=True)[0]), True),
    "shifted_by_columns": (lambda *qkv: shifted(*qkv, lambda scores: scores.amax(-2, keepdim=True)), False),
    "scaled_keys": (lambda q, k, v: (q @ k.mT * q[0, 0, 0, :6]).softmax(-1) @ v, False),
    "heads_mixed": (lambda q, k, v: (q @ k.mT).softmax(-1).transpose(1, 2) @ v[:, :1], False),
    "unlike_sharing": (lambda q, k, v: (q @ k[:, :1].mT).softmax(-1) @ v, False),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_of_attention_keep_their_values_and_gradients(name):
    function, is_attention = SPELLINGS[name]
    values = np.random.default_rng(0).normal(size=(3, 3, 4, 6, 8))
    results = []
    for is_rewritten in (False, True):
        inputs = [fastnn.tensor(each, requires_grad=True) for each in values]
        fastnn.manual_seed(1)
        if is_rewritten:
            program = rewrite(trace(function, *inputs))
            assert any(node.op.name == "attention" for node in program.nodes) == is_attention
        y = program(*inputs)[0] if is_rewritten else function(*inputs)
        y.sin().sum().backward()
        results.append([y, *(each.grad for each in inputs)])
    for plain, rewritten in zip(*results, strict=True):
        np.testing.assert_allclose(rewritten.numpy(), plain.numpy(), rtol=1e-9, atol=1e-11)


@pytest.mark.gpu
def test_a_matrix_of_odd_widths_is_padded_as_a_linear_layer_is():
    matrix, x = fastnn.randn(7, 5, device="cuda", requires_grad=True), fastnn.randn(3, 7, device="cuda")
    with fastnn.autocast(dtype=fastnn.bfloat16):
        program = trace(lambda x: ((x @ matrix).float().square().sum(),), x)
        gradients = []
        for each in (program, rewrite(program)):
            each(x)[0].backward()
            gradients.append(matrix.grad.numpy())
            matrix.grad = None
    assert any(node.op.name == "linear" for node in each.nodes)
    np.testing.assert_allclose(*gradients, rtol=2e-2, atol=1e-2)
