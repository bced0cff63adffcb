description: Vision Transformer, tiny
architecture: vit
settings: {depth: 12, heads: 3, width: 192, patch: 16}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
