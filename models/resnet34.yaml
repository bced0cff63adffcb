description: ResNet-34
architecture: resnet
settings: {block: basic, depths: [3, 4, 6, 3]}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
