model: {name: mlp}
data: {file: own_data.py, class: Waves, noise: 0.3, workers: 2}
optimizer: {type: adamw, lr: 3e-3}
train: {steps: 200, eval_every: 100}
