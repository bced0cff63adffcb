model: {file: diffusion.py, class: Denoiser}
task: {file: diffusion.py, class: Denoise, steps: 100}
data: {type: digits}
optimizer: {type: adamw, lr: 3e-3}
schedule: {type: cosine, warmup_steps: 20}
train: {steps: 2000, batch_size: 128, eval_every: 500}
