# A tiny ViT on the built-in sample of Fashion-MNIST, for a CPU and no network.
#   vitpe train --config quickstart.yaml
size: 28
out: runs/quickstart
model:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, embed_dim: 64, depth: 4, num_heads: 4, mlp_ratio: 2}
  position: learned_1d
  table_init: sincos
  mlp_init: fan_in
data:
  dataset: fashion_sample
  batch_size: 64
  crop_mode: squash
augment:
  crop_scale: 0.85
  crop_ratio: 1.1
optim:
  name: muon
  lr: 8e-3
  muon_momentum: 0.8
  weight_decay: 0.15
  schedule: linear
trainer:
  max_epochs: 15
sweep:
  methods: [timm, crop, auto]
