description: ConvNeXt, small
architecture: convnext
settings: {depths: [3, 3, 27, 3], widths: [96, 192, 384, 768]}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
