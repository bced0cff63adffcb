# A narrow ResNet-18 on the shipped digits. model.name=resnet34 or resnet50 makes it deeper.
name: digits-resnet
model: {name: resnet18, stem: small, width: 16, zero_init_residual: true}
data:
  type: digits
optimizer: {type: adamw, lr: 5e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 30}
train:
  batch_size: 64
  steps: 300
  eval_every: 100
