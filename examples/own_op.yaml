model:
  file: own_op.py
  layers: [flatten, linear: {out_features: 64}, softsign, linear]
data: {type: digits}
optimizer: {type: adamw, lr: 5e-3}
train: {steps: 200}
