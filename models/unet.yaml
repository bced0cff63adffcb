description: U-Net over a convolutional encoder, for segmentation
architecture: unet
settings: {encoder: resnet18}
counted_for: {input_shape: [3, 224, 224], outputs: 21}
