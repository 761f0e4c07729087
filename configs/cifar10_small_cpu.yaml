# A 0.3M-parameter ViT on CIFAR-10, for one epoch on a CPU.
#   vitpe train --config cifar10_small_cpu.yaml
size: 32
out: runs/cifar10_small_cpu
model:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, embed_dim: 96, depth: 4, num_heads: 3, mlp_ratio: 2}
  position: learned_1d
  table_init: sincos
  # This suits Muon better than timm's initialisation does.
  mlp_init: fan_in
data:
  dataset: cifar10
  batch_size: 96
  crop_mode: squash
augment:
  crop_scale: 0.85
  crop_ratio: 1.1
  # With grow_from, this about halves the cost of the average step.
  patch_drop: 0.25
resolution:
  grow_from: 0.5
optim:
  name: muon
  lr: 1e-2
  # A short run needs less momentum than the default.
  muon_momentum: 0.8
  weight_decay: 0.15
  schedule: linear
trainer:
  max_epochs: 1
