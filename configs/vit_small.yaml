# ViT-S/4 on CIFAR-10, for one GPU.
#   python train.py --config vit_small.yaml
size: 32
seed: 0
out: runs/vit_small
model:
  name: vit_small_patch16_224
  args: {patch_size: 4}
  position: learned_1d
  table_init: sincos
  mlp_init: fan_in
  drop_path: 0.1
data:
  dataset: cifar10
  batch_size: 256
  crop_mode: squash
augment:
  crop_scale: 0.6
  policy: trivial
  erase: 0.25
  mixup: 0.8
  cutmix: 1.0
  mix_prob: 0.5
  patch_drop: 0.25
resolution:
  grow_from: 0.75
  batch_follows: true
optim:
  name: muon
  # The learning rate falls with the model's width, from 8e-3 at a width of 96.
  lr: 2e-3
  muon_momentum: 0.9
  weight_decay: 0.1
  schedule: linear
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 5
  log_every_n_steps: 50
