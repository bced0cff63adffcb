# A multilayer perceptron on the shipped digits.
name: digits-mlp
model: {name: mlp, dropout: 0.1}
data:
  type: digits
optimizer: {type: adamw, lr: 3e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 30}
train:
  batch_size: 64
  steps: 500
  eval_every: 100
