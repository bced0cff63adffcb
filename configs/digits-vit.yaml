# A small Vision Transformer on the shipped digits.
name: digits-vit
model: {name: vit-tiny, patch: 4, depth: 4, heads: 4, width: 64}
data:
  type: digits
optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 30}
train:
  batch_size: 64
  steps: 600
  eval_every: 100
