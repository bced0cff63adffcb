description: Vision Transformer, small
architecture: vit
settings: {depth: 12, heads: 6, width: 384, patch: 16}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
