description: ConvNeXt, atto
architecture: convnext
settings: {depths: [2, 2, 6, 2], widths: [40, 80, 160, 320]}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
