"""Image classifiers in six usual styles."""

import fastnn
import fastnn.nn.functional as F
from fastnn import Tensor, nn


class ChannelNorm(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class NextBlock(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.mix, self.norm = nn.Conv2d(dim, dim, 7, padding=3, groups=dim), nn.LayerNorm(dim)
        self.up, self.down = nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)
        self.scale = nn.Parameter(1e-3 * fastnn.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        h = self.down(F.gelu(self.up(self.norm(self.mix(x).permute(0, 2, 3, 1)))))
        return x + (self.scale * h).permute(0, 3, 1, 2)


class ConvNeXt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(3, 96, 4, 4), ChannelNorm(96)]
        for dim, depth in ((96, 3), (192, 3), (384, 9), (768, 3)):
            if dim > 96:
                layers += [ChannelNorm(dim // 2), nn.Conv2d(dim // 2, dim, 2, 2)]
            layers += [NextBlock(dim) for _ in range(depth)]
        self.body, self.norm, self.head = nn.Sequential(*layers), nn.LayerNorm(768), nn.Linear(768, 1000)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.body(x).mean((2, 3))))


def conv_norm(i: int, o: int, size: int = 1, stride: int = 1, groups: int = 1, act: bool = True) -> nn.Module:
    layers = [nn.Conv2d(i, o, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(o)]
    return nn.Sequential(*layers, *([nn.SiLU()] if act else []))


class Inverted(nn.Module):
    def __init__(self, i: int, o: int, size: int, stride: int, growth: int) -> None:
        super().__init__()
        wide, self.skip = i * growth, stride == 1 and i == o
        self.widen = nn.Sequential(
            *([conv_norm(i, wide)] if growth > 1 else []), conv_norm(wide, wide, size, stride, wide)
        )
        self.squeeze, self.excite = nn.Conv2d(wide, i // 4, 1), nn.Conv2d(i // 4, wide, 1)
        self.narrow = conv_norm(wide, o, act=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.widen(x)
        h = self.narrow(h * fastnn.sigmoid(self.excite(F.silu(self.squeeze(h.mean((2, 3), keepdim=True))))))
        return x + h if self.skip else h


class EfficientNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers, i = [conv_norm(3, 32, 3, 2)], 32
        stages = (
            (16, 3, 1, 1),
            (24, 3, 2, 2),
            (40, 5, 2, 2),
            (80, 3, 2, 3),
            (112, 5, 1, 3),
            (192, 5, 2, 4),
            (320, 3, 1, 1),
        )
        for o, size, stride, depth in stages:
            for n in range(depth):
                layers.append(Inverted(i, o, size, 1 if n else stride, 1 if o == 16 else 6))
                i = o
        self.body, self.head = nn.Sequential(*layers, conv_norm(320, 1280)), nn.Linear(1280, 1000)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x).mean((2, 3)))


class GroupBlock(nn.Module):
    def __init__(self, i: int, o: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.GroupNorm(32, i),
            nn.SiLU(),
            nn.Conv2d(i, o, 3, padding=1),
            nn.GroupNorm(32, o),
            nn.SiLU(),
            nn.Conv2d(o, o, 3, padding=1),
        )
        self.skip = nn.Conv2d(i, o, 1) if i != o else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.skip(x) + self.body(x)


class UNet(nn.Module):
    """A diffusion model's trunk (GroupNorm, SiLU, skips by concatenation) under a classifier's head."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 128, 3, padding=1)
        self.downs = nn.ModuleList([GroupBlock(128, 128), GroupBlock(128, 256), GroupBlock(256, 256)])
        self.ups = nn.ModuleList([GroupBlock(512, 256), GroupBlock(512, 256), GroupBlock(384, 128)])
        self.middle, self.head = GroupBlock(256, 256), nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for block in self.downs:
            skips.append(block(x))
            x = F.avg_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block in self.ups:
            x = block(fastnn.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x.mean((2, 3)))


def windows(x: Tensor) -> Tensor:
    b, h, w, c = x.shape
    return x.view(b, h // 7, 7, w // 7, 7, c).permute(0, 1, 3, 2, 4, 5).reshape(-1, 49, c)


class WindowBlock(nn.Module):
    offsets: Tensor
    apart: Tensor

    def __init__(self, dim: int, side: int, shift: int) -> None:
        super().__init__()
        self.heads, self.shift, self.norm1, self.norm2 = dim // 32, shift, nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.qkv, self.out = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
        self.table = nn.Parameter(0.02 * fastnn.randn(169, self.heads))
        place = fastnn.arange(49) // 7 * 13 + fastnn.arange(49) % 7
        self.register_buffer("offsets", (place[:, None] - place + 84).flatten())
        wrapped = (fastnn.arange(side) >= side - shift).float()
        region = windows((2 * wrapped[:, None] + wrapped).view(1, side, side, 1))
        self.register_buffer("apart", -100 * (region != region.transpose(1, 2)).float())

    def forward(self, x: Tensor) -> Tensor:
        b, h, w, c = x.shape
        y = self.norm1(x)
        y = windows(y.roll((-self.shift, -self.shift), (1, 2)) if self.shift else y)
        q, k, v = self.qkv(y).reshape(-1, 49, 3, self.heads, 32).permute(2, 0, 3, 1, 4).unbind(0)
        scores = (q * 32**-0.5) @ k.transpose(-2, -1) + self.table[self.offsets].view(49, 49, -1).permute(2, 0, 1)
        if self.shift:
            scores = (scores.view(b, -1, self.heads, 49, 49) + self.apart[:, None]).view(-1, self.heads, 49, 49)
        y = self.out((scores.softmax(-1) @ v).transpose(1, 2).reshape(-1, 49, c))
        y = y.view(b, h // 7, w // 7, 7, 7, c).permute(0, 1, 3, 2, 4, 5).reshape(b, h, w, c)
        x = x + (y.roll((self.shift, self.shift), (1, 2)) if self.shift else y)
        return x + self.mlp(self.norm2(x))


class Merge(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm, self.narrow = nn.LayerNorm(4 * dim), nn.Linear(4 * dim, 2 * dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.narrow(self.norm(fastnn.cat([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1)))


class Swin(nn.Module):
    """Attention in shifted windows, written out, with a learned bias."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 96, 4, 4), nn.Sequential(nn.LayerNorm(96))
        for dim, side, depth in ((96, 56, 2), (192, 28, 2), (384, 14, 6), (768, 7, 2)):
            self.body.extend([WindowBlock(dim, side, 3 * (n % 2 and side > 7)) for n in range(depth)])
            self.body.append(Merge(dim) if side > 7 else nn.LayerNorm(dim))
        self.head = nn.Linear(768, 1000)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.stem(x).permute(0, 2, 3, 1)).mean((1, 2)))


class MixerBlock(nn.Module):
    def __init__(self, tokens: int, dim: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.across = nn.Sequential(nn.Linear(tokens, dim // 2), nn.GELU(), nn.Linear(dim // 2, tokens))
        self.within = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.across(self.norm1(x).transpose(1, 2)).transpose(1, 2)
        return x + self.within(self.norm2(x))


class Mixer(nn.Module):
    """MLP-Mixer: transposes, and a width that tensor cores do not like."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 512, 16, 16), nn.Sequential(*(MixerBlock(196, 512) for _ in range(8)))
        self.norm, self.head = nn.LayerNorm(512), nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.body(self.stem(x).flatten(2).transpose(1, 2))).mean(1))


def norm_conv(i: int, o: int, size: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(i), nn.ReLU(inplace=True), nn.Conv2d(i, o, size, padding=size // 2, bias=False))


class DenseLayer(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(norm_conv(channels, 128, 1), norm_conv(128, 32, 3))

    def forward(self, x: Tensor) -> Tensor:
        return fastnn.cat([x, self.body(x)], 1)


class DenseNet(nn.Module):
    """The norm before the convolution, and features that grow by concatenation."""

    def __init__(self) -> None:
        super().__init__()
        self.body, channels = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1, bias=False)), 64
        for stage in range(3):
            self.body.extend([DenseLayer(channels + 32 * n) for n in range(6)])
            channels += 192
            if stage < 2:
                self.body.extend([norm_conv(channels, channels // 2, 1), nn.AvgPool2d(2)])
                channels //= 2
        self.norm, self.head = nn.BatchNorm2d(channels), nn.Linear(channels, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.adaptive_avg_pool2d(F.relu(self.norm(self.body(x))), 1).flatten(1))
