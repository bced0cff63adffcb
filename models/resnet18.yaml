description: ResNet-18
architecture: resnet
settings: {block: basic, depths: [2, 2, 2, 2]}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
