description: LSTM language model
architecture: lstm
settings: {depth: 2, width: 256, context: 64}
counted_for: {input_shape: [64], outputs: 65}
