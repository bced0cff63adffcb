# Fine-tune DistilBERT to label texts, from a table with the columns `text` and `label`.
# Name yours with data.path=FILE, data.text=NAME and data.target=NAME. For BERT or RoBERTa, change model.pretrained.
name: finetune-distilbert
model: {pretrained: "hf:distilbert/distilbert-base-uncased", context: 128}
data:
  type: csv
  path: data/texts.csv
  text: text
  target: label
optimizer: {type: adamw, lr: 5e-5, weight_decay: 0.01}
schedule: {type: cosine, warmup_fraction: 0.1}
train:
  batch_size: 32
  epochs: 3
  clip_norm: 1.0
  keep_checkpoints: 1
  best_metric: accuracy
