description: Multilayer perceptron, for tables and tiny images
architecture: mlp
settings: {hidden: [256, 256]}
counted_for: {input_shape: [784], outputs: 10}
