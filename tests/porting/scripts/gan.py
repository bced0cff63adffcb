"""A conditional DCGAN with spectral norm, a hinge loss and an averaged generator."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.nn.utils import spectral_norm
from torch.utils.data import DataLoader, TensorDataset

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.backends.cudnn.benchmark = True


def weights_init(m):
    if m.__class__.__name__.find("Conv") != -1:
        nn.init.normal_(m.weight.data, 0.0, 0.2)
    elif isinstance(m, nn.BatchNorm2d):
        m.weight.data.normal_(mean=1.0, std=0.02)
        m.bias.data.fill_(0)


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.label = nn.Embedding(3, 2)
        self.main = nn.Sequential(
            nn.ConvTranspose2d(6, 8, 4, 1, 0, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(True),
            nn.PixelShuffle(2),
            nn.ReflectionPad2d(1),
            nn.Conv2d(2, 1, 3),
            nn.Tanh(),
        )

    def forward(self, z, labels):
        return self.main(torch.cat((z, self.label(labels)), -1)[..., None, None])


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(
            spectral_norm(nn.Conv2d(4, 4, 3, 1, 1)),
            nn.LeakyReLU(0.2, inplace=True),
            nn.AvgPool2d(3, 2, ceil_mode=True),
            nn.InstanceNorm2d(4, affine=True),
            nn.AdaptiveMaxPool2d((2, None)),
        )
        self.out = nn.utils.weight_norm(nn.Linear(32, 1))

    def forward(self, images, labels):
        onehot = torch.zeros(labels.size(0), 3, device=images.device).scatter_(1, labels.view(-1, 1), 1)
        planes = onehot.view(-1, 3, 1, 1).expand(-1, -1, *images.shape[2:])
        return self.out(self.main(torch.cat([images, planes], dim=1)).flatten(1)).view(-1)


def build():
    return nn.ModuleDict({"G": Generator().apply(weights_init), "D": Discriminator()})


def run(models):
    rng, log = np.random.default_rng(0), []
    G, D = (models[name].to(device, memory_format=torch.channels_last) for name in "GD")
    average = copy.deepcopy(G).eval().requires_grad_(False)
    data = TensorDataset(torch.FloatTensor(rng.uniform(-1, 1, (14, 1, 8, 8))), torch.LongTensor(rng.integers(0, 3, 14)))
    opt_G = torch.optim.Adam(G.parameters(), lr=2e-3, betas=(0.5, 0.999), eps=1e-4)
    opt_D = torch.optim.RMSprop(D.parameters(), lr=1e-3, eps=1e-4)
    for real, labels in DataLoader(data, batch_size=4, drop_last=True, pin_memory=device.type == "cuda"):
        real, labels = real.to(device, non_blocking=True), labels.to(device)
        z = Variable(torch.Tensor(rng.normal(size=(4, 4)).tolist())).type(torch.FloatTensor).to(device)
        fake = G(z, labels)
        D.zero_grad()
        loss_D = F.relu(1.0 - D(real, labels)).mean() + F.relu(1.0 + D(fake.detach(), labels)).mean()
        loss_D.backward()
        opt_D.step()
        opt_G.zero_grad(set_to_none=True)
        loss_G = nn.BCEWithLogitsLoss()(D(fake, labels), torch.full((4,), 0.9, dtype=torch.float, device=device))
        loss_G.backward()
        opt_G.step()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), G.parameters(), strict=True):
                slow.mul_(0.9).add_(fast.data, alpha=0.1)
        log += [loss_D.item(), loss_G.item()]
    with torch.inference_mode():
        return [*log, average(z, labels).add(1).div_(2).clamp_(0, 1)]
