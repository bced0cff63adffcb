"""PPO on a recorded rollout, with a contrastive loss on the encoder and a look at each loss's gradient."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, Independent, Normal

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.use_deterministic_algorithms(True)


def layer_init(layer, std=2**0.5):
    torch.nn.init.orthogonal_(layer.weight, std)
    torch.nn.init.constant_(layer.bias, 0.0)
    return layer


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(layer_init(nn.Linear(np.array((2, 2)).prod(), 8)), nn.Tanh())
        self.heads = nn.ModuleDict(
            [(name, layer_init(nn.Linear(8, n), 1)) for name, n in [("choice", 3), ("mean", 2), ("value", 1)]]
        )
        self.log_std = nn.Parameter(torch.zeros(1, 2))
        self.logit_scale = nn.Parameter(torch.tensor(np.log(1 / 0.5), dtype=torch.float32))
        self.register_buffer("queue", F.normalize(torch.randn(8, 12), dim=0))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))

    def forward(self, observations, choices, forces):
        h = self.encoder(observations)
        mean = self.heads["mean"](h)
        discrete = Categorical(logits=self.heads["choice"](h))
        continuous = Independent(Normal(mean, self.log_std.expand_as(mean).exp()), 1)
        log_prob = discrete.log_prob(choices) + continuous.log_prob(forces)
        return log_prob, discrete.entropy() + continuous.entropy(), self.heads["value"](h).flatten()

    def contrastive(self, first, second):
        z = F.normalize(self.encoder(torch.vstack([first, second])), dim=-1)
        similarity = F.cosine_similarity(z[:, None], z[None], dim=2)
        own = torch.eye(len(z), dtype=torch.bool, device=z.device)
        positives = torch.cat([torch.diag(similarity, len(first)), torch.diag(similarity, -len(first))])
        others = torch.cat([similarity[~own].view(len(z), -1), z @ self.queue.clone()], 1)
        start = int(self.pointer)
        self.queue[:, start : start + len(first)] = z[: len(first)].detach().T
        self.pointer[0] = (start + len(first)) % 12
        scale = self.logit_scale.exp()
        return (torch.logsumexp(others * scale, 1) - positives * scale).mean()


def build():
    return Agent()


def run(agent):
    agent, rng, log = agent.to(device), np.random.default_rng(0), []
    observations, forces = torch.zeros((8, 4)).to(device), torch.zeros(8, 2).to(device)
    choices, rewards, dones = (torch.zeros(8, device=device) for _ in range(3))
    for step in range(8):
        observations[step], forces[step] = torch.tensor(rng.normal(size=4)), torch.from_numpy(rng.normal(size=2))
        choices[step], rewards[step], dones[step] = int(rng.integers(3)), rng.normal(), step == 4
    with torch.no_grad():
        old_log_probs, _, values = agent(observations, choices.long(), forces)
        advantages, running = torch.zeros_like(rewards), 0
        for t in reversed(range(7)):
            delta = rewards[t] + 0.99 * values[t + 1] * (1.0 - dones[t]) - values[t]
            advantages[t] = running = delta + 0.94 * (1.0 - dones[t]) * running
    optimizer = torch.optim.Adam(agent.parameters(), lr=0.01, eps=1e-4)
    for batch in [*rng.permutation(8).reshape(2, 4)] * 2:
        log_probs, entropy, predicted = agent(observations[batch], choices.long()[batch], forces[batch])
        ratio = (log_probs - old_log_probs[batch]).exp()
        ratio.retain_grad()
        gain = (advantages[batch] - advantages.mean()) / (advantages.std() + 1e-8)
        policy = torch.max(-gain * ratio, -gain * torch.clamp(ratio, 0.95, 1.05)).mean() - 0.01 * entropy.mean()
        value = F.smooth_l1_loss(predicted, (advantages + values)[batch])
        shared = list(agent.encoder.parameters())
        grads = [
            nn.utils.parameters_to_vector(torch.autograd.grad(x, shared, retain_graph=True)) for x in (policy, value)
        ]
        before = agent.log_std.grad
        optimizer.zero_grad()
        (policy + value + agent.contrastive(observations[batch], observations[batch].roll(1, 1))).backward()
        optimizer.step()
        moments = optimizer.state[agent.log_std]
        log += [policy, torch.dot(*grads), ratio.grad, moments["exp_avg"].clone(), float(moments["step"])]
        log += [] if before is None else [before]
    return [*log, torch.quantile(advantages, 0.9), np.mean([((ratio - 1).abs() > 0.05).float().mean().item()])]
