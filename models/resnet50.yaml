description: ResNet-50 v1.5
architecture: resnet
settings: {block: bottleneck, depths: [3, 4, 6, 3]}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
