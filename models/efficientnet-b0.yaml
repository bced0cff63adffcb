description: EfficientNet-B0
architecture: efficientnet
settings: {width_multiplier: 1.0, depth_multiplier: 1.0}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
