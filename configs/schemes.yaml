# The seven position schemes on the built-in sample, three seeds each. No scheme is tuned.
#   vitpe compare --config schemes.yaml --out studies/schemes
# It trains at 20 px, below the images' 28, so that a larger test size holds real detail.
seeds: [0, 1, 2]
variants:
  learned_1d: {model.position: learned_1d}
  learned_2d: {model.position: learned_2d}
  sincos: {model.position: sincos}
  none: {model.position: none}
  rope: {model.position: none, model.relative: rope}
  alibi: {model.position: none, model.relative: alibi}
  bias: {model.position: none, model.relative: bias}
size: 20
model:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, embed_dim: 64, depth: 4, num_heads: 4, mlp_ratio: 2}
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
  lr: 5e-3
  schedule: linear
trainer:
  max_epochs: 10
sweep:
  sizes: [12, 16, 20, 28, 40]
