# A 0.3M-parameter ViT on CIFAR-10, for six epochs on a CPU.
#   vitpe train --config cifar10_cpu.yaml
size: 32
out: runs/cifar10_cpu
model:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, embed_dim: 96, depth: 4, num_heads: 3, mlp_ratio: 2}
  position: learned_1d
  table_init: sincos
  # This suits Muon better than timm's initialisation does.
  mlp_init: fan_in
data:
  dataset: cifar10
  batch_size: 128
  crop_mode: squash
augment:
  crop_scale: 0.75
  crop_ratio: 1.1
  # With grow_from, this about halves the cost of the average step.
  patch_drop: 0.25
resolution:
  grow_from: 0.5
optim:
  name: muon
  lr: 8e-3
  # A short run needs less momentum than the default.
  muon_momentum: 0.85
  weight_decay: 0.15
  schedule: linear
trainer:
  max_epochs: 6
  check_val_every_n_epoch: 3
  limit_val_batches: 16
sweep:
  sizes: [24, 32, 48]
  methods: [timm]
