description: A small Llama
architecture: llama
settings: {depth: 6, heads: 6, width: 384, context: 256}
counted_for: {input_shape: [256], outputs: 65}
