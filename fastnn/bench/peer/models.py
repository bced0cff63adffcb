"""The zoo's architectures in plain PyTorch, under the same parameter names, so that weights carry over."""

import builtins
import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from types import SimpleNamespace as Options
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastnn.files import JsonObject
from fastnn.zoo.architectures.base import rounded_channels
from fastnn.zoo.architectures.mobilenet_v2 import STAGES

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}
_PADDED_ABOVE = 1024  # a smaller vocabulary's head takes no time, and torch.compile pads it by itself


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def convnet(options: Options, info: Options) -> nn.Module:
    channels, height, width = info.input_shape
    features = nn.Sequential()
    for outputs in options.channels:
        for _ in range(options.convs):
            features.extend([_conv(channels, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
            channels = outputs
        features.append(nn.MaxPool2d(2))
        height, width = height // 2, width // 2
    hidden = [nn.Linear(channels * height * width, options.hidden), nn.ReLU(inplace=True), nn.Dropout(options.dropout)]
    return _named(
        features=features, classifier=nn.Sequential(nn.Flatten(), *hidden, nn.Linear(options.hidden, info.outputs))
    )


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class ResidualBlock(nn.Module):
    """`convs` has the output channels, kernel size and stride of each convolution."""

    def __init__(self, inputs: int, convs: list[tuple[int, int, int]], stride: int) -> None:
        super().__init__()
        self.depth, channels = len(convs), inputs
        for number, conv in enumerate(convs, 1):
            self.add_module(f"conv{number}", _conv(channels, *conv))
            self.add_module(f"bn{number}", nn.BatchNorm2d(channels := conv[0]))
        same = stride == 1 and inputs == channels
        self.downsample = None if same else nn.Sequential(_conv(inputs, channels, 1, stride), nn.BatchNorm2d(channels))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            if number == self.depth:
                y += x if self.downsample is None else self.downsample(x)
            y = F.relu(y, inplace=True)
        return y


def resnet(options: Options, info: Options) -> nn.Module:
    small, channels = options.stem == "small", options.width
    model = _named(
        conv1=_conv(info.input_shape[0], channels, *((3, 1) if small else (7, 2))),
        bn1=nn.BatchNorm2d(channels),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.Identity() if small else nn.MaxPool2d(3, 2, 1),
    )
    for number, depth in enumerate(options.depths):
        stage, inner = nn.Sequential(), options.width << number
        for index in range(depth):
            stride = 2 if number and not index else 1
            basic = [(inner, 3, stride), (inner, 3, 1)]
            convs = basic if options.block == "basic" else [(inner, 1, 1), (inner, 3, stride), (4 * inner, 1, 1)]
            stage.append(ResidualBlock(channels, convs, stride))
            channels = convs[-1][0]
        model.add_module(f"layer{number + 1}", stage)
    model.add_module("pool", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(options.dropout)))
    model.add_module("fc", nn.Linear(channels, info.outputs))
    return model


class Attend(nn.Module):
    """From packed queries, keys and values to merged heads, through views and PyTorch's fused attention."""

    def __init__(self, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.heads, self.dropout, self.causal = heads, dropout, causal

    def forward(self, packed: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in packed.chunk(3, dim=2))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=self.causal)
        return mixed.transpose(1, 2).flatten(2)


class TransformerBlock(nn.Module):
    """Pre-norm. GPT-2 and timm name the same six layers differently."""

    def __init__(self, options: Options, causal: bool) -> None:
        super().__init__()
        gpt_names, timm_names = "ln_1 c_attn c_proj ln_2 c_fc c_proj", "norm1 qkv proj norm2 fc1 fc2"
        self.first_norm, qkv, out, self.second_norm, up, down = (gpt_names if causal else timm_names).split()
        width, inner = options.width, options.mlp_width or 4 * options.width
        bias, qkv_bias = (options.bias, options.bias) if causal else (True, options.qkv_bias)
        attend = Attend(options.heads, options.dropout if causal else options.attention_dropout, causal)
        activation = _ACTIVATIONS[options.activation]()
        self.add_module(self.first_norm, nn.LayerNorm(width, options.norm_eps, bias=bias))
        self.attn = _named(
            **{qkv: _linear(width, 3 * width, qkv_bias), "attend": attend, out: _linear(width, width, bias)}
        )
        self.add_module(self.second_norm, nn.LayerNorm(width, options.norm_eps, bias=bias))
        self.mlp = _named(**{up: _linear(width, inner, bias), "act": activation, down: _linear(inner, width, bias)})
        self.drop = nn.Dropout(options.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attn(getattr(self, self.first_norm)(x)))
        return x + self.drop(self.mlp(getattr(self, self.second_norm)(x)))


def _linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


class ViT(nn.Module):
    def __init__(self, options: Options, info: Options) -> None:
        super().__init__()
        channels, height, width = info.input_shape
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, options.width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + height * width // options.patch**2, options.width))
        self.patch_embed = _named(proj=nn.Conv2d(channels, options.width, options.patch, options.patch))
        self.drop = nn.Dropout(options.dropout)
        self.blocks = nn.Sequential(*(TransformerBlock(options, causal=False) for _ in range(options.depth)))
        self.norm = nn.LayerNorm(options.width, options.norm_eps)
        self.head = _linear(options.width, info.outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.patch_embed(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], dim=1) + self.pos_embed
        return self.head(self.norm(self.blocks(self.drop(x))[:, 0]))


class GPT(nn.Module):
    """As in nanoGPT, a large vocabulary gets unused tokens up to a multiple of 64: 50,257 becomes 50,304."""

    def __init__(self, options: Options, info: Options) -> None:
        super().__init__()
        vocabulary = options.vocabulary or info.outputs
        unused = -vocabulary % 64 if vocabulary > _PADDED_ABOVE else 0
        self.padding = unused * options.width * (1 if options.tied else 2)
        self.wte = nn.Embedding(vocabulary + unused, options.width)
        self.wpe = nn.Embedding(options.positions or options.context, options.width)
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=0.02)
        self.drop = nn.Dropout(options.dropout)
        self.h = nn.Sequential(*(TransformerBlock(options, causal=True) for _ in range(options.depth)))
        self.ln_f = nn.LayerNorm(options.width, options.norm_eps, bias=options.bias)
        self.lm_head = _linear(options.width, vocabulary + unused, bias=False)
        if options.tied:
            self.lm_head.weight = self.wte.weight

    def forward(self, ids: Tensor) -> Tensor:
        x = self.drop(self.wte(ids) + self.wpe.weight[: ids.shape[1]])
        return self.lm_head(self.ln_f(self.h(x)))


class LlamaBlock(nn.Module):
    def __init__(self, options: Options) -> None:
        super().__init__()
        width, self.head_width = options.width, options.head_width
        queries, keys, inner = options.heads * self.head_width, options.kv_heads * self.head_width, options.mlp_width
        sizes = {
            "q_proj": (width, queries),
            "k_proj": (width, keys),
            "v_proj": (width, keys),
            "o_proj": (queries, width),
        }
        self.input_layernorm = nn.RMSNorm(width, options.norm_eps)
        self.self_attn = nn.ModuleDict({name: _linear(*size, bias=False) for name, size in sizes.items()})
        sizes = {"gate_proj": (width, inner), "up_proj": (width, inner), "down_proj": (inner, width)}
        self.post_attention_layernorm = nn.RMSNorm(width, options.norm_eps)
        self.mlp = nn.ModuleDict({name: _linear(*size, bias=False) for name, size in sizes.items()})

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=3)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=3).type_as(heads)

        h = self.input_layernorm(x)
        q, k, v = (
            self.self_attn[f"{name}_proj"](h).unflatten(2, (-1, self.head_width)).transpose(1, 2) for name in "qkv"
        )
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        h = self.post_attention_layernorm(x)
        return x + self.mlp["down_proj"](F.silu(self.mlp["gate_proj"](h)) * self.mlp["up_proj"](h))


class Llama(nn.Module):
    """Its vocabulary is padded as GPT's is."""

    def __init__(self, options: Options, info: Options) -> None:
        super().__init__()
        options.vocabulary = options.vocabulary or info.outputs
        options.head_width = options.head_width or options.width // options.heads
        options.kv_heads = options.kv_heads or options.heads
        options.mlp_width = options.mlp_width or -(-options.width // 24) * 64
        unused = -options.vocabulary % 64 if options.vocabulary > _PADDED_ABOVE else 0
        self.padding = unused * options.width * (1 if options.tied else 2)
        self.embed_tokens = nn.Embedding(options.vocabulary + unused, options.width)
        nn.init.normal_(self.embed_tokens.weight, std=0.02)
        self.layers = nn.ModuleList(LlamaBlock(options) for _ in range(options.depth))
        self.norm = nn.RMSNorm(options.width, options.norm_eps)
        self.lm_head = _linear(options.width, options.vocabulary + unused, bias=False)
        if options.tied:
            self.lm_head.weight = self.embed_tokens.weight
        speeds = options.rope_base ** -(torch.arange(0, options.head_width, 2) / options.head_width)
        angles = torch.outer(torch.arange(options.context), speeds)
        self.cos, self.sin = nn.Buffer(angles.cos(), persistent=False), nn.Buffer(angles.sin(), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed_tokens(ids)
        for block in self.layers:
            x = block(x, self.cos[: ids.shape[1]], self.sin[: ids.shape[1]])
        return self.lm_head(self.norm(x))


class LSTMLanguageModel(nn.Module):
    def __init__(self, options: Options, info: Options) -> None:
        super().__init__()
        width, between = options.width, options.dropout if options.depth > 1 else 0.0
        self.embedding, self.drop = nn.Embedding(info.outputs, width), nn.Dropout(options.dropout)
        self.lstm = nn.LSTM(width, width, options.depth, batch_first=True, dropout=between)
        self.head = nn.Linear(width, info.outputs)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.drop(self.lstm(self.drop(self.embedding(ids)))[0]))


def mobilenet_v2(options: Options, info: Options) -> nn.Module:
    def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
        return nn.Sequential(_conv(inputs, outputs, kernel, stride, groups), nn.BatchNorm2d(outputs), nn.ReLU6(True))

    early_stride, inputs = 1 if options.stem == "small" else 2, rounded_channels(32 * options.width_multiplier)
    features = nn.Sequential(unit(info.input_shape[0], inputs, 3, early_stride))
    for number, (expansion, channels, blocks, first_stride) in enumerate(STAGES):
        outputs = rounded_channels(channels * options.width_multiplier)
        for stride in [early_stride if number == 1 else first_stride] + [1] * (blocks - 1):
            inner, kind = inputs * expansion, Residual if stride == 1 and inputs == outputs else nn.Sequential
            widening = [unit(inputs, inner, 1)] if expansion > 1 else []
            narrowing = _conv(inner, outputs, 1), nn.BatchNorm2d(inputs := outputs)
            features.append(kind(*widening, unit(inner, inner, 3, stride, inner), *narrowing))
    last = rounded_channels(1280 * max(1.0, options.width_multiplier))
    return _named(
        features=features.append(unit(inputs, last, 1)),
        pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        classifier=nn.Sequential(nn.Dropout(options.dropout), _linear(last, info.outputs)),
    )


def own_model(model: Options, info: Options) -> nn.Module:
    """The user's file, run with `torch` for each import of `fastnn`."""

    def swapped(name: str, *others: Any, **options: Any) -> Any:
        return __import__(re.sub(r"^fastnn\b", "torch", name), *others, **options)

    # torch.compile imports the module of each class by its name.
    names = vars(sys.modules.setdefault("own_model", ModuleType("own_model")))
    names["__builtins__"] = {**vars(builtins), "__import__": swapped}
    exec(compile(Path(model.file).read_bytes(), model.file, "exec"), names)
    factory: Any = names[model.options["class"]]
    offered = {"input_shape": tuple(info.input_shape), "outputs": info.outputs, "vocabulary": info.vocabulary}
    taken = inspect.signature(factory).parameters
    return factory(**{name: value for name, value in (offered | model.options).items() if name in taken})


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def _layer(described: JsonObject) -> nn.Module:
    if "layers" in described:
        return (Residual if described["kind"] == "Residual" else nn.Sequential)(*map(_layer, described["layers"]))
    return getattr(nn, described["kind"])(**described["arguments"])


_BUILDERS: dict[str, Callable[[Options, Options], nn.Module]] = {
    "convnet": convnet,
    "file": own_model,
    "gpt": GPT,
    "llama": Llama,
    "lstm": LSTMLanguageModel,
    "mobilenet-v2": mobilenet_v2,
    "layers": lambda options, info: _layer(vars(options)),
    "resnet": resnet,
    "vit": ViT,
}


def build_model(model: JsonObject, info: JsonObject) -> nn.Module:
    """Both arguments are as `describe_for_peer` gives them."""
    return _BUILDERS[model["name"]](Options(**model), Options(**info))


def parameter_count(model: nn.Module) -> int:
    """Without the rows that only pad a vocabulary."""
    return sum(parameter.numel() for parameter in model.parameters()) - (
        model.padding if isinstance(model, GPT | Llama) else 0
    )
