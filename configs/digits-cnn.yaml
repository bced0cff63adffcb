# A small CNN on 8×8 handwritten digits. The data ships with fastnn, so this needs no network and no GPU.
name: digits-cnn
model:
  layers:
    - conv2d: {out_channels: 32, kernel_size: 3, padding: 1, bias: false}
    - batch_norm2d
    - relu
    - conv2d: {out_channels: 32, kernel_size: 3, padding: 1, bias: false}
    - batch_norm2d
    - relu
    - max_pool2d: {kernel_size: 2}
    - conv2d: {out_channels: 64, kernel_size: 3, padding: 1, bias: false}
    - batch_norm2d
    - relu
    - max_pool2d: {kernel_size: 2}
    - flatten
    - dropout: {p: 0.2}
    - linear: {out_features: 10}
data:
  type: digits
optimizer: {type: adamw, lr: 5e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 30}
train:
  batch_size: 64
  steps: 400
  eval_every: 100
