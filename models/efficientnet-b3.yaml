description: EfficientNet-B3
architecture: efficientnet
settings: {width_multiplier: 1.2, depth_multiplier: 1.4, dropout: 0.3}
counted_for: {input_shape: [3, 300, 300], outputs: 1000}
