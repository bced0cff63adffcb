# A transformer that learns to label texts, from a CSV with the columns `text` and `label`.
# Name yours with data.path=FILE, and other columns with data.text=NAME and data.target=NAME.
name: classify-text
model: {name: text-classifier, depth: 2, width: 64, context: 64}
data:
  type: csv
  path: data/texts.csv
  text: text
  target: label
  tokenizer: bpe
  vocab_size: 2048
optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.1}
schedule: {type: cosine, warmup_steps: 30}
train:
  batch_size: 32
  steps: 500
  clip_norm: 1.0
  eval_every: 100
