# A small CNN for Fashion-MNIST, written out as a list of layers. The data is downloaded once; data.path=FOLDER
# reads the four published files from there instead.
name: fashion-cnn
model:
  layers:
    - repeat:
        times: 2
        layers:
          - conv2d: {out_channels: 32, kernel_size: 3, padding: 1, bias: false}
          - batch_norm2d
          - relu
    - max_pool2d: {kernel_size: 2}
    - repeat:
        times: 2
        layers:
          - conv2d: {out_channels: 64, kernel_size: 3, padding: 1, bias: false}
          - batch_norm2d
          - relu
    - max_pool2d: {kernel_size: 2}
    - flatten
    - linear: {out_features: 128}
    - relu
    - dropout: {p: 0.25}
    - linear: {out_features: 10}
data:
  type: fashion_mnist
optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_steps: 200, min_lr: 1e-5}
train:
  batch_size: 128
  epochs: 10
