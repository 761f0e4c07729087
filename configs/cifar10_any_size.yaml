# One model for 16 to 64 px on CIFAR-10, for a CPU.
#   vitpe train --config cifar10_any_size.yaml
size: 32
out: runs/cifar10_any_size
model:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, embed_dim: 96, depth: 4, num_heads: 3, mlp_ratio: 2}
  position: learned_1d
  table_init: sincos
  mlp_init: fan_in
data:
  dataset: cifar10
  batch_size: 128
  crop_mode: squash
augment:
  crop_scale: 0.8
  crop_ratio: 1.1
  # Enlarged patches are smooth. Blurring the largest training size prepares the model for sizes above it.
  blur: 1.0
resolution:
  sizes: [16, 24, 32, 48]
  shares: [6, 1, 6, 7]
  max_patches: 42
  val_sizes: [16, 64]
optim:
  name: muon
  lr: 8e-3
  muon_momentum: 0.8
  weight_decay: 0.15
  schedule: linear
trainer:
  # A longer run gains more at 32 px than at 16.
  max_epochs: 5
  limit_val_batches: 2
sweep:
  sizes: [16, 24, 32, 48, 64]
  methods: [timm]
