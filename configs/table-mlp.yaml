# Predict one column of a table from the others: data.path=FILE data.target=COLUMN.
# Classes or amounts are told from the column. The recipe has no data of its own, so it quotes no result.
name: table-mlp
model: {name: mlp, hidden: [128, 128], dropout: 0.1}
data:
  type: csv
  path: data/table.csv
  target: label
  val_fraction: 0.2
optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 20}
train:
  batch_size: 32
  steps: 2000
  eval_every: 50
  early_stopping: {patience: 10}
