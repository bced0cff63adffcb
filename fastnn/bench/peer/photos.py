"""The peer trained from JPEG files, through PyTorch's DataLoader."""

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, RandomSampler

from fastnn.bench.peer.measure import prepare
from fastnn.bench.photos import CROP_AREAS, time_epochs
from fastnn.bench.worker import Result
from fastnn.core.cpu import usable_cores
from fastnn.data.images.framing import CROP_DRAWS, Framing
from fastnn.files import JsonObject

_ENDLESS = 2**40  # samples, so that the workers never run dry between epochs


class Crops(Dataset):
    """The calls of Pillow that torchvision's ImageFolder, RandomResizedCrop and RandomHorizontalFlip make.

    Images stay bytes until they are on the device, which is faster than the usual ToTensor and Normalize.
    """

    def __init__(self, root: Path, size: tuple[int, int]) -> None:
        self.files, self.size = sorted(map(str, root.glob("*/*.jpg"))), size

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        with Image.open(file := self.files[index]) as photo:
            draws = [random.random() for _ in range(CROP_DRAWS)]
            rows, columns = Framing(self.size, self.size).random_crop(photo.size[::-1], CROP_AREAS, draws)
            image = photo.crop((columns.start, rows.start, columns.stop, rows.stop))
        image = image.resize(self.size[::-1], Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return torch.from_numpy(np.array(image)), int(Path(file).parent.name)


def measure(folder: str, spec: JsonObject, mode: str, started: float) -> Result:
    step, (inputs, targets) = prepare(spec, mode)
    on_gpu, batch_size = step.device.type == "cuda", spec["batch_size"]
    run = step.captured(inputs, targets) if mode == "graph" else lambda: step(inputs, targets)
    run()  # before the workers start, or they would load ahead while it compiles
    crops = Crops(Path(folder, "photos", "train"), (inputs.shape[2], inputs.shape[3]))
    sampler = RandomSampler(crops, num_samples=_ENDLESS)
    batches = iter(DataLoader(crops, batch_size, sampler=sampler, num_workers=usable_cores(), pin_memory=on_gpu))

    def train() -> None:
        pixels, labels = (part.to(step.device, non_blocking=True) for part in next(batches))
        inputs.copy_(pixels.permute(0, 3, 1, 2)).sub_(127.5).div_(64)
        targets.copy_(labels)
        run()

    synchronize = torch.cuda.synchronize if on_gpu else lambda: None
    return time_epochs(train, synchronize, len(crops) // batch_size, batch_size, started)
