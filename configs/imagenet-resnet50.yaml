# ResNet-50 on ImageNet-1k: data.path=FOLDER, with train/ and val/, each with a folder for each class.
# It follows torchvision's first recipe, for which torchvision reports 76.1% top-1 accuracy.
# Its accuracy has not been run with fastnn.
name: imagenet-resnet50
model: {name: resnet50}
data:
  type: image_folder
  path: data/imagenet
  size: 224
  crop_fraction: 0.875  # validation sees the middle 224 of 256
  interpolation: bilinear
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  augment: {resized_crop: [0.08, 1], flip: true}
optimizer: {type: sgd, lr: 0.1, momentum: 0.9, weight_decay: 1e-4, decay_all: true}
schedule: {type: step, step_size: 150120, gamma: 0.1}  # every 30 epochs, of 5,004 steps each
train:
  batch_size: 256
  epochs: 90
  best_metric: accuracy
