description: DistilBERT
architecture: bert
settings: {depth: 6, heads: 12, width: 768, token_types: 0, head_activation: relu}
counted_for: {input_shape: [512], outputs: 2, vocabulary: 30522}
