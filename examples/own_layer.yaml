model:
  file: own_layer.py
  layers:
    - conv2d: {out_channels: 16, kernel_size: 3}
    - relu
    - squeeze_excite: {reduction: 2}
    - flatten
    - linear
data: {type: digits}
optimizer: {type: adamw, lr: 5e-3}
train: {steps: 200}
