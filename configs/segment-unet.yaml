# A U-Net over timm's ResNet-18, for photos with masks: data.images=FOLDER data.masks=FOLDER.
# Any published ResNet, ConvNeXt or EfficientNet can be the encoder.
name: segment-unet
model: {name: unet, pretrained: "hf:timm/resnet18.a1_in1k"}
data:
  type: image_masks
  images: data/images
  masks: data/masks
  size: 256
  crop_fraction: 1.0
  augment: {resized_crop: [0.5, 1], flip: true}
optimizer:
  type: adamw
  lr: 2e-3
  weight_decay: 0.01
  groups: [{match: encoder, lr_scale: 0.2}]
schedule: {type: cosine, warmup_fraction: 0.05}
train:
  batch_size: 16
  epochs: 30
  best_metric: miou
