# The recipe of vit_small.yaml on a 1.8M-parameter ViT, for a CPU that has bf16 instructions.
#   python train.py --config vit_narrow.yaml
size: 32
seed: 0
out: runs/vit_narrow
model:
  name: vit_tiny_patch16_224
  # global_pool: avg classifies from the mean of the patches, which suits a small model.
  args: {patch_size: 4, depth: 6, num_heads: 6, mlp_ratio: 2, global_pool: avg}
  position: learned_1d
  table_init: sincos
  mlp_init: fan_in
data:
  dataset: cifar10
  batch_size: 256
  crop_mode: squash
augment:
  crop_scale: 0.7
  # There is no Mixup, CutMix, erasing or drop path, which hold a small model back.
  policy: rand
  patch_drop: 0.25
resolution:
  grow_from: 0.625
optim:
  name: muon
  lr: 5e-3
  muon_momentum: 0.9
  weight_decay: 0.1
  schedule: linear
trainer:
  max_epochs: 60
  check_val_every_n_epoch: 10
  limit_val_batches: 4
  log_every_n_steps: 50
  compile: true
sweep:
  sizes: [32]
  methods: [timm]
