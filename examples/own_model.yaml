model: {file: own_model.py, class: ResidualMLP, hidden: 64}
data: {type: digits}
optimizer: {type: adamw, lr: 5e-3}
train: {steps: 200}
