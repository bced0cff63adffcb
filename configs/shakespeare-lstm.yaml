# An LSTM that learns Shakespeare letter by letter, on a CPU.
# The text is downloaded once; data.path=FILE trains on a file of yours instead.
name: shakespeare-lstm
model: {name: lstm, depth: 1, width: 256, context: 64}
data:
  type: text
  corpus: tiny_shakespeare
  tokenizer: char
optimizer: {type: adamw, lr: 6e-3, weight_decay: 0.1}
schedule: {type: cosine, warmup_steps: 50, min_lr: 1e-4}
train:
  batch_size: 12
  steps: 1000
  clip_norm: 1.0
  eval_every: 250
  eval_batch_size: 32
