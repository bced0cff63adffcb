"""A plain training loop, as in PyTorch, on two spirals. Run it with: python examples/plain_loop.py"""

import numpy as np

import fastnn
import fastnn.nn.functional as F
from fastnn import nn

device = "cuda" if fastnn.cuda.is_available() else "cpu"
fastnn.manual_seed(0)

labels = np.arange(400) % 2
radius = np.linspace(0.2, 2, 400)
angle = 3 * radius + np.pi * labels
x = fastnn.tensor(np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]), fastnn.float32, device)
y = fastnn.tensor(labels, device=device)

model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)).to(device)
optimizer = fastnn.optim.AdamW(model.parameters(), lr=1e-2)

for _ in range(200):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with fastnn.no_grad():
    accuracy = (model(x).argmax(1) == y).float().mean().item()
print(f"loss {loss.item():.4f}, accuracy {accuracy:.3f}")
