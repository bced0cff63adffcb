"""A data set as for PyTorch: noisy waves, to be told apart by their shape."""

import numpy as np


class Waves:
    classes = ("sine", "square", "saw")

    def __init__(self, split: str, noise: float = 0.3):
        self.size, self.noise = {"train": 1024, "val": 256, "test": 256}[split], noise
        self.phases = np.random.default_rng(list(split.encode())).uniform(0, 0.1, self.size)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        turns, label = np.linspace(0, 2, 48) + self.phases[index], index % 3
        wave = [np.sin(2 * np.pi * turns), np.sign(np.sin(2 * np.pi * turns)), 2 * (turns % 1) - 1][label]
        return wave + self.noise * np.random.randn(48), label  # np.random is seeded for each sample and step
