"""A VAE with a vector-quantised latent: a custom Function, moving-average codebooks, AMP and a validation phase."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.utils.data import DataLoader, Dataset, Subset, random_split

device = "cuda" if torch.cuda.is_available() else "cpu"


class Pictures(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        return {
            "image": rng.random((1, 7, 7), np.float32),
            "noise": torch.from_numpy(rng.normal(size=(3, 4, 4))).float(),
        }


class Nearest(torch.autograd.Function):
    @staticmethod
    def forward(ctx, latents, codebook, limit):
        codes = torch.cdist(latents, codebook).argmin(dim=1)
        ctx.mark_non_differentiable(codes)
        ctx.save_for_backward(latents)
        ctx.limit = limit
        return codebook[codes], codes

    @staticmethod
    def backward(ctx, grad_output, _):
        (latents,) = ctx.saved_tensors
        grad = grad_output.clone()
        grad[latents.abs() > ctx.limit] = 0
        return grad, None, None


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.pool = nn.Conv2d(1, 6, 3, padding="same"), nn.MaxPool2d(2, ceil_mode=True, return_indices=True)
        self.widen, self.unpool, self.out = nn.Conv2d(3, 6, 1), nn.MaxUnpool2d(2), nn.Conv2d(6, 1, 3, padding=1)
        self.codebook = nn.Buffer(torch.randn(5, 3))
        self.register_buffer("usage", torch.ones(5))

    def forward(self, x, noise):
        pooled, indices = self.pool(F.selu(self.conv(x)))
        mu, logvar = pooled.chunk(2, dim=1)
        posterior = Normal(mu, logvar.mul(0.5).exp_())
        z = (posterior.loc + noise * posterior.scale).movedim(1, -1)
        flat = z.reshape(-1, 3)
        quantised, codes = Nearest.apply(flat, self.codebook, 1.5)
        if self.training:
            sums = torch.zeros_like(self.codebook).index_add_(0, codes, flat.detach())
            counts = torch.bincount(codes, minlength=5)
            self.usage.mul_(0.8).add_(counts, alpha=0.2)
            used = counts > 0
            self.codebook.data[used] = torch.lerp(self.codebook[used], sums[used] / counts[used, None], 0.2)
        h = self.unpool(
            self.widen(quantised.view_as(z).permute(0, 3, 1, 2).contiguous()), indices, output_size=x.size()
        )
        kl = kl_divergence(posterior, Normal(0.0, 1.0)).sum(axis=(1, 2, 3)).mean()
        return torch.sigmoid(self.out(h)), kl + F.mse_loss(flat, quantised.detach())


def build():
    return VAE()


def run(model):
    model, log = model.to(device), []
    parts = random_split(Pictures(), [0.7, 0.3], generator=torch.Generator().manual_seed(42))
    loaders = {
        "train": DataLoader(Subset(Pictures(), range(len(parts[0]))), 4),
        "val": DataLoader(parts[1].dataset, 12),
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
    scaler = torch.amp.GradScaler(device, init_scale=128.0)
    for phase in ["train", "val"] * 3:
        model.train(phase == "train")
        for batch in loaders[phase]:
            x, noise = (value.to(device) for value in batch.values())
            with torch.set_grad_enabled(phase == "train"), torch.autocast(device_type=device, enabled=False):
                reconstruction, penalty = model(x, noise)
                loss = F.binary_cross_entropy(reconstruction, x, reduction="sum") / len(x) + 0.1 * penalty
            if loss.requires_grad:
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                log.append(nn.utils.clip_grad_norm_(model.parameters(), 5.0))
                scaler.step(optimizer)
                scaler.update()
            else:
                scheduler.step(loss.detach())
            log += [loss.item(), optimizer.param_groups[0]["lr"]]
    return [*log, model.usage]
