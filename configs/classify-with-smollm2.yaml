# Give the language model SmolLM2 a head that labels texts, from a table with the columns `text` and `label`.
# Name yours with data.path=FILE, data.text=NAME and data.target=NAME.
name: classify-with-smollm2
model: {pretrained: "hf:HuggingFaceTB/SmolLM2-135M", context: 128, freeze: [embed_tokens]}
data:
  type: csv
  path: data/texts.csv
  text: text
  target: label
optimizer: {type: adamw, lr: 1e-4, weight_decay: 0.01}
schedule: {type: cosine, warmup_fraction: 0.1}
train:
  batch_size: 32
  epochs: 2
  clip_norm: 1.0
  keep_checkpoints: 1
  best_metric: accuracy
