# Take a model that was pretrained at 224 to 384, for one GPU. The optimiser, length and crop are DeiT III's.
#   vitpe finetune deit3_small_patch16_224.fb_in1k --config finetune_384.yaml --data.dataset /path/to/imagenet
size: 384
model:
  drop_path: 0.1
data:
  batch_size: 64
  crop_pct: 1.0
augment:
  crop_scale: 0.08
  crop_ratio: 1.33
  policy: rand
optim:
  name: adamw
  lr: 1e-5
  weight_decay: 0.1
  layer_decay: 1.0
trainer:
  max_epochs: 20
  accumulate_grad_batches: 8
sweep:
  sizes: [224, 384, 448]
