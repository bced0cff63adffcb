description: Transformer encoder that classifies texts
architecture: text-classifier
settings: {depth: 4, heads: 4, width: 128, context: 128, dropout: 0.1}
counted_for: {input_shape: [128], outputs: 2, vocabulary: 128}
