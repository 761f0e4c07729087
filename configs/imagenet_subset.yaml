# ViT-S/16 at 224 on 100 of ImageNet's classes, for one GPU.
#   python train.py --config imagenet_subset.yaml --data.dataset /path/to/imagenet
# For a published subset, add --data.classes with a file of its WordNet ids.
# If decoding holds the GPU back, add --data.cache with a folder on a fast disk that has 31 GB free.
size: 224
seed: 0
out: runs/imagenet_subset
model:
  name: vit_small_patch16_224
  position: learned_1d
  table_init: sincos
  mlp_init: fan_in
  drop_path: 0.1
data:
  dataset: imagenet
  classes: 100
  batch_size: 256
  crop_pct: 0.875
augment:
  crop_scale: 0.08
  crop_ratio: 1.33
  policy: rand
  erase: 0.25
  mixup: 0.8
  cutmix: 1.0
  mix_prob: 0.5
  patch_drop: 0.25
resolution:
  grow_from: 0.6
  batch_follows: true
optim:
  name: muon
  lr: 2e-3
  muon_momentum: 0.9
  weight_decay: 0.1
  schedule: linear
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 5
  log_every_n_steps: 50
