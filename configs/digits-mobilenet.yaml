# A narrow MobileNetV2 on the shipped digits.
name: digits-mobilenet
model: {name: mobilenet-v2, stem: small, width_multiplier: 0.35}
data:
  type: digits
optimizer: {type: adamw, lr: 5e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 30}
train:
  batch_size: 64
  steps: 300
  eval_every: 100
