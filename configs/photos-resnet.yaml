# ResNet-18 from scratch, on a folder of photos for each class: data.path=FOLDER.
# With fewer than several thousand photos, finetune-resnet18 is the better start.
# The recipe has no data of its own, so it quotes no result.
name: photos-resnet
model: {name: resnet18, zero_init_residual: true}
data:
  type: image_folder
  path: data/images
  size: 160
  crop_fraction: 0.875
  augment: {resized_crop: [0.3, 1], flip: true, color_jitter: 0.3, erase: 0.25}
loss: {label_smoothing: 0.1}
optimizer: {type: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_fraction: 0.05}
train:
  batch_size: 64
  epochs: 60
  best_metric: accuracy
