model: {file: experts.py, class: MixtureOfExperts, experts: 4, active: 2}
task: {file: experts.py, class: Balanced, weight: 0.01}
data: {type: digits}
optimizer: {type: adamw, lr: 3e-3}
train: {steps: 300, eval_every: 100}
