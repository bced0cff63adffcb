# A GPT that learns Shakespeare letter by letter, small enough for a laptop's CPU. The sizes are those of
# nanoGPT's CPU example. The text is downloaded once; data.path=FILE trains on a file of yours instead.
name: shakespeare-char-cpu
model: {name: gpt, depth: 4, heads: 4, width: 128, context: 64, dropout: 0.0}
data:
  type: text
  corpus: tiny_shakespeare
  tokenizer: char
  val_fraction: 0.1
optimizer: {type: adamw, lr: 3e-3, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {type: cosine, warmup_steps: 100, min_lr: 1e-4}
train:
  batch_size: 12
  steps: 2000
  clip_norm: 1.0
  eval_every: 500
  eval_batch_size: 32
