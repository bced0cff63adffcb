# The zoo's ConvNet on the shipped digits.
name: digits-convnet
model: {name: convnet}
data:
  type: digits
optimizer: {type: adamw, lr: 3e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 30}
train:
  batch_size: 64
  steps: 400
  eval_every: 100
