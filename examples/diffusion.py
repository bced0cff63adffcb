"""A denoising diffusion model (Ho et al., 2020) that draws digits.

fastnn train --config examples/diffusion.yaml --out runs/diffusion
python examples/diffusion.py runs/diffusion digits.png
"""

import math
import sys

import numpy as np

import fastnn
import fastnn.nn.functional as F
from fastnn import nn


class Block(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.norm, self.shift = nn.LayerNorm(width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x, condition):
        return x + self.down(F.silu(self.up(self.norm(x) + self.shift(condition))))


class Denoiser(nn.Module):
    """From a noisy image, its step and its class, to the noise that was added."""

    def __init__(self, input_shape, outputs: int, width: int = 128, depth: int = 3):
        super().__init__()
        pixels = math.prod(input_shape)
        self.register_buffer("frequencies", (-math.log(1000) * fastnn.arange(width // 2) / (width // 2)).exp())
        self.time, self.label = nn.Linear(width, width), nn.Embedding(outputs, width)
        self.stem, self.head = nn.Linear(pixels, width), nn.Linear(width, pixels)
        self.blocks = nn.ModuleList([Block(width) for _ in range(depth)])

    def forward(self, images, steps, labels):
        angles = steps.float().unsqueeze(1) * self.frequencies
        condition = F.silu(self.time(fastnn.cat([angles.sin(), angles.cos()], 1)) + self.label(labels))
        x = self.stem(images.flatten(1))
        for block in self.blocks:
            x = block(x, condition)
        return self.head(x).reshape(images.shape)


class Denoise(fastnn.Task):
    def __init__(self, steps: int = 100):
        self.steps = steps
        self.betas = np.linspace(0.01, 20, steps) / steps
        self.signal = fastnn.tensor(np.cumprod(1 - self.betas), fastnn.float32)  # fastnn moves it to the model's device

    def loss(self, model, batch):
        images = batch["input"]
        steps = fastnn.randint(self.steps, (len(images),), device=images.device)
        noise, signal = fastnn.randn_like(images), self.signal[steps].reshape(-1, 1, 1, 1)
        noisy = signal.sqrt() * images + (1 - signal).sqrt() * noise
        return (model(noisy, steps, batch["target"]) - noise).square().flatten(1).mean(1)

    @fastnn.no_grad()
    def draw(self, model, labels, shape):
        """From pure noise, a step at a time."""
        images, signals = fastnn.randn(len(labels), *shape, device=labels.device), np.cumprod(1 - self.betas)
        for step in reversed(range(self.steps)):
            noise, beta = model(images, fastnn.full_like(labels, step), labels), self.betas[step]
            images = (images - noise * (beta / math.sqrt(1 - signals[step]))) / math.sqrt(1 - beta)
            if step:
                images = images + math.sqrt(beta) * fastnn.randn_like(images)
        return images


if __name__ == "__main__":
    from PIL import Image

    trained = fastnn.infer.load(sys.argv[1], precision="fp32", trust_code=True)
    digits = fastnn.arange(80, device=trained.backend.device) % 10
    drawn = Denoise(trained.config["task"]["steps"]).draw(trained.model, digits, trained.info.input_shape).numpy()
    pixels = (drawn * trained.preprocessor.std[0] + trained.preprocessor.mean[0]).clip(0, 1)
    sheet = (
        np.pad(pixels, [(0, 0), (0, 0), (1, 1), (1, 1)]).reshape(8, 10, 10, 10).transpose(0, 2, 1, 3).reshape(80, 100)
    )
    Image.fromarray(np.uint8(255 * sheet)).resize((600, 480), Image.Resampling.NEAREST).save(sys.argv[2])
