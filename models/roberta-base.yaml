description: RoBERTa, base
architecture: bert
settings: {depth: 12, heads: 12, width: 768, token_types: 1, first_position: 2, norm_eps: 1.0e-5}
counted_for: {input_shape: [512], outputs: 2, vocabulary: 50265}
