# A narrow EfficientNet on the shipped digits.
name: digits-efficientnet
model: {name: efficientnet-b0, stem: small, width_multiplier: 0.25, depth_multiplier: 0.5, drop_path: 0.1}
data:
  type: digits
optimizer: {type: adamw, lr: 5e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 30}
train:
  batch_size: 64
  steps: 300
  eval_every: 100
