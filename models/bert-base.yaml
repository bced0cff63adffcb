description: BERT, base, for classifying or scoring texts and pairs
architecture: bert
settings: {depth: 12, heads: 12, width: 768}
counted_for: {input_shape: [512], outputs: 2, vocabulary: 30522}
