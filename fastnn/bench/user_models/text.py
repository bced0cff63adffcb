"""Language models in four usual styles."""

import math

import fastnn
import fastnn.nn.functional as F
from fastnn import Tensor, nn


def rms(x: Tensor) -> Tensor:
    return F.rms_norm(x, (x.shape[-1],))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return fastnn.cat([a * cos + b * sin, b * cos - a * sin], -1).type_as(x)


class SpeedrunBlock(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (nn.Linear(dim, dim, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(dim, 4 * dim, bias=False), nn.Linear(4 * dim, dim, bias=False)
        self.mix = nn.Parameter(fastnn.tensor([1.0, 0.0]))

    def forward(self, x: Tensor, first: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        b, t, d = x.shape
        x = self.mix[0] * x + self.mix[1] * first
        h = rms(x)
        q, k, v = (layer(h).view(b, t, self.heads, -1).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = rotate(rms(q), cos, sin), rotate(rms(k), cos, sin)
        a = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(a.transpose(1, 2).reshape(b, t, d))
        return x + self.down(F.relu(self.up(rms(x))).square())


class Speedrun(nn.Module):
    """Rotary positions by hand, QK-norm, squared ReLU, a skip from the embedding, capped logits."""

    cos: Tensor
    sin: Tensor

    def __init__(self, depth: int = 12, dim: int = 768, heads: int = 6, context: int = 1024) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(50304, dim), nn.Linear(dim, 50304, bias=False)
        self.blocks = nn.ModuleList([SpeedrunBlock(dim, heads) for _ in range(depth)])
        half = dim // heads // 2
        angles = fastnn.outer(fastnn.arange(context).float(), (-9.21 * fastnn.arange(half).float() / half).exp())
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, ids: Tensor) -> Tensor:
        x = first = rms(self.tokens(ids))
        for block in self.blocks:
            x = block(x, first, self.cos, self.sin)
        return 30 * fastnn.tanh(self.head(rms(x)) / 30)


class MaskedBlock(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (nn.Linear(dim, dim) for _ in range(4))
        self.up, self.down = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)
        self.norm1, self.norm2, self.drop = nn.LayerNorm(dim), nn.LayerNorm(dim), nn.Dropout(0.1)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        b, t, d = x.shape
        q, k, v = (layer(x).view(b, t, self.heads, -1).transpose(1, 2) for layer in (self.q, self.k, self.v))
        a = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=0.1)
        x = self.norm1(x + self.drop(self.o(a.transpose(1, 2).reshape(b, t, d))))
        return self.norm2(x + self.drop(self.down(F.gelu(self.up(x)))))


class MaskedEncoder(nn.Module):
    """BERT's shape: post-norm, with a padding mask."""

    def __init__(self, depth: int = 12, dim: int = 768, heads: int = 12, context: int = 512) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(50304, dim), nn.LayerNorm(dim)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.places = nn.Parameter(0.02 * fastnn.randn(context, dim))
        self.blocks = nn.ModuleList([MaskedBlock(dim, heads) for _ in range(depth)])

    def forward(self, ids: Tensor) -> Tensor:
        mask = (ids != 0)[:, None, None, :]
        x = self.norm(self.tokens(ids) + self.places)
        for block in self.blocks:
            x = block(x, mask)
        return F.linear(x, self.tokens.weight)


class PlainNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gain, self.shift = nn.Parameter(fastnn.ones(dim)), nn.Parameter(fastnn.zeros(dim))

    def forward(self, x: Tensor) -> Tensor:
        mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, unbiased=False)
        return self.gain * (x - mean) / fastnn.sqrt(variance + 1e-5) + self.shift


class TextbookBlock(nn.Module):
    allowed: Tensor

    def __init__(self, dim: int, heads: int, context: int) -> None:
        super().__init__()
        self.heads, self.norm1, self.norm2, self.drop = heads, PlainNorm(dim), PlainNorm(dim), nn.Dropout(0.1)
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.up, self.down = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)
        self.register_buffer("allowed", fastnn.ones(context, context).tril().view(1, 1, context, context))

    def forward(self, x: Tensor) -> Tensor:
        b, t, d = x.shape
        q, k, v = (part.view(b, t, self.heads, -1).transpose(1, 2) for part in self.qkv(self.norm1(x)).split(d, 2))
        scores = (q @ k.transpose(-2, -1)) / math.sqrt(k.shape[-1])
        weights = F.softmax(scores.masked_fill(self.allowed[:, :, :t, :t] == 0, -math.inf), dim=-1)
        x = x + self.drop(self.out((self.drop(weights) @ v).transpose(1, 2).contiguous().view(b, t, d)))
        h = self.up(self.norm2(x))
        h = 0.5 * h * (1 + fastnn.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        return x + self.drop(self.down(h))


class Textbook(nn.Module):
    """A GPT with its norm, its GELU and its attention all written out."""

    def __init__(self, depth: int = 8, dim: int = 512, heads: int = 8, context: int = 512) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(50304, dim), nn.Embedding(context, dim)
        self.blocks = nn.Sequential(*(TextbookBlock(dim, heads, context) for _ in range(depth)))
        self.norm, self.head = PlainNorm(dim), nn.Linear(dim, 50304, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.places(fastnn.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


class WideNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(fastnn.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * fastnn.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return (x * cos + fastnn.cat([-x[..., half:], x[..., :half]], -1) * sin).to(x.dtype)


def repeat_heads(x: Tensor, times: int) -> Tensor:
    b, heads, t, d = x.shape
    return x[:, :, None].expand(b, heads, times, t, d).reshape(b, heads * times, t, d)


class GatedBlock(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm1, self.norm2, self.q_norm, self.k_norm = WideNorm(dim), WideNorm(dim), WideNorm(64), WideNorm(64)
        self.q, self.k, self.v = nn.Linear(dim, dim), nn.Linear(dim, dim // 4), nn.Linear(dim, dim // 4)
        self.o = nn.Linear(dim, dim, bias=False)
        self.gate, self.up = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, 3 * dim, bias=False)
        self.down = nn.Linear(3 * dim, dim, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        b, t, _ = x.shape
        h = self.norm1(x)
        q, k, v = (layer(h).view(b, t, -1, 64).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = turn(self.q_norm(q), cos, sin), turn(self.k_norm(k), cos, sin)
        a = F.scaled_dot_product_attention(q, repeat_heads(k, 4), repeat_heads(v, 4), is_causal=True)
        x = x + self.o(a.transpose(1, 2).reshape(b, t, -1))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Gated(nn.Module):
    """A decoder as model libraries write it: norms in float32, rotary tables made at each call, repeated keys."""

    speeds: Tensor

    def __init__(self, depth: int = 12, dim: int = 1024, context: int = 1024) -> None:
        super().__init__()
        self.tokens, self.norm, self.head = nn.Embedding(32000, dim), WideNorm(dim), nn.Linear(dim, 32000, bias=False)
        self.blocks = nn.ModuleList([GatedBlock(dim) for _ in range(depth)])
        self.register_buffer("speeds", 1e4 ** -(fastnn.arange(0, 64, 2).float() / 64))

    def forward(self, ids: Tensor) -> Tensor:
        angles = fastnn.arange(ids.shape[1], device=ids.device).float()[:, None] * self.speeds
        angles, x = fastnn.cat([angles, angles], -1), self.tokens(ids)
        for block in self.blocks:
            x = block(x, angles.cos(), angles.sin())
        return self.head(self.norm(x)).float()
