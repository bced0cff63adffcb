# A GPT that learns Shakespeare letter by letter, for a GPU. The sizes are those of nanoGPT's example. The text is
# downloaded once; data.path=FILE trains on a file of yours instead.
name: shakespeare-char
model: {name: gpt, depth: 6, heads: 6, width: 384, context: 256, dropout: 0.2, bias: false}
data:
  type: text
  corpus: tiny_shakespeare
  tokenizer: char
  val_fraction: 0.1
optimizer: {type: adamw, lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {type: cosine, warmup_steps: 100, min_lr: 1e-4}
train:
  batch_size: 64
  steps: 2500 # past about this many, the model learns the text by heart and validation loss rises
  clip_norm: 1.0
  eval_every: 250
