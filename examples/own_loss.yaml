model: {file: own_loss.py, name: mlp, hidden: [64]}
loss: {type: poly1, epsilon: 2}
data: {type: digits}
optimizer: {type: adamw, lr: 5e-3}
train: {steps: 200}
