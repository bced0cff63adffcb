description: MobileNetV2
architecture: mobilenet-v2
settings: {width_multiplier: 1.0}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
