# A narrow ConvNeXt on the shipped digits.
name: digits-convnext
model: {name: convnext-atto, patch: 1, depths: [1, 2], widths: [24, 48], layer_scale: 1.0, drop_path: 0.1}
data:
  type: digits
optimizer: {type: adamw, lr: 4e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 30}
train:
  batch_size: 64
  steps: 300
  eval_every: 100
