description: Two stages of convolution, BatchNorm, ReLU and pooling
architecture: convnet
settings: {channels: [32, 64], hidden: 128, dropout: 0.25}
counted_for: {input_shape: [1, 28, 28], outputs: 10}
