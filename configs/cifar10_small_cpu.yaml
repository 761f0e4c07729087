# A 0.3M-parameter ViT on CIFAR-10, for a CPU. docs/results.md has its time and accuracy.
#   vitpe train --config cifar10_small_cpu.yaml
size: 32
out: runs/cifar10_small_cpu
model:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, embed_dim: 96, depth: 4, num_heads: 3, mlp_ratio: 2}
  position: learned_1d
  table_init: sincos
  attention_init: mimetic
data:
  dataset: cifar10
  batch_size: 128
  crop_mode: squash
augment:
  crop_scale: 0.85
  crop_ratio: 1.1
optim:
  name: muon
  lr: 5e-3
  schedule: linear
trainer:
  max_epochs: 1
