# Fine-tune a small BERT to score pairs of texts, from a table with the columns `first`, `second` and `score`.
# Name yours with data.path=FILE, data.text=[NAME,NAME] and data.target=NAME.
name: score-pairs
model: {pretrained: "hf:sentence-transformers/all-MiniLM-L6-v2", context: 128}
data:
  type: csv
  path: data/pairs.csv
  text: [first, second]
  target: score
  task: regression
optimizer: {type: adamw, lr: 1e-4, weight_decay: 0.01}
schedule: {type: cosine, warmup_fraction: 0.1}
train:
  batch_size: 32
  epochs: 4
  clip_norm: 1.0
  keep_checkpoints: 1
