description: Vision Transformer, base
architecture: vit
settings: {depth: 12, heads: 12, width: 768, patch: 16}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
