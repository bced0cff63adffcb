description: ConvNeXt, base
architecture: convnext
settings: {depths: [3, 3, 27, 3], widths: [128, 256, 512, 1024]}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
