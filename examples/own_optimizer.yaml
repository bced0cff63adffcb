model: {name: mlp, hidden: [64]}
data: {type: digits}
optimizer: {file: own_optimizer.py, class: AdaBelief, betas: [0.9, 0.99]}
schedule: {type: cosine}
train: {batch_size: 64, steps: 300}
