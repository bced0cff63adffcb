# Fine-tune timm's ResNet-18 on your images: data.path=FOLDER, with a folder for each class.
name: finetune-resnet18
model: {name: resnet18, pretrained: "hf:timm/resnet18.a1_in1k"}
data:
  type: image_folder
  path: data/images
  augment: {resized_crop: [0.6, 1], flip: true}
optimizer:
  type: adamw
  lr: 5e-4
  weight_decay: 0.05
  groups: [{match: fc, lr_scale: 10}]  # the new head has further to go
schedule: {type: cosine, warmup_steps: 10}
train:
  batch_size: 32
  epochs: 5
  best_metric: accuracy
