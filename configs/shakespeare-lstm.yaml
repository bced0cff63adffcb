# An LSTM that learns Shakespeare letter by letter, on a CPU.
# The text is downloaded once; data.path=FILE trains on a file of yours instead.
extends: shakespeare-char-cpu.yaml
name: shakespeare-lstm
model: {name: lstm, depth: 1, width: 256, context: 64}
optimizer: {lr: 6e-3}
train:
  steps: 1000
  eval_every: 250
