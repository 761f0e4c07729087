# A search over three settings of each position scheme, on a holdout.
#   vitpe compare --config schemes_tuning.yaml --out studies/tuning
seeds: [0]
variants:
  learned_1d 0.25: {model.position: learned_1d, model.table_scale: 0.25}
  learned_1d 0.5: {model.position: learned_1d, model.table_scale: 0.5}
  learned_1d 1: {model.position: learned_1d, model.table_scale: 1}
  learned_2d 0.25: {model.position: learned_2d, model.table_scale: 0.25}
  learned_2d 0.5: {model.position: learned_2d, model.table_scale: 0.5}
  learned_2d 1: {model.position: learned_2d, model.table_scale: 1}
  sincos 0.25: {model.position: sincos, model.table_scale: 0.25}
  sincos 0.5: {model.position: sincos, model.table_scale: 0.5}
  sincos 1: {model.position: sincos, model.table_scale: 1}
  none 5e-3: {model.position: none, optim.lr: 5e-3}
  none 1e-2: {model.position: none, optim.lr: 1e-2}
  none 2e-2: {model.position: none, optim.lr: 2e-2}
  rope axial 2: {model.position: none, model.relative: rope, model.relative_scale: 2}
  rope mixed 1: {model.position: none, model.relative: rope, model.rope: mixed}
  rope mixed 2: {model.position: none, model.relative: rope, model.rope: mixed, model.relative_scale: 2}
  alibi 2: {model.position: none, model.relative: alibi, model.relative_scale: 2}
  alibi 8: {model.position: none, model.relative: alibi, model.relative_scale: 8}
  alibi 32: {model.position: none, model.relative: alibi, model.relative_scale: 32}
  bias 3: {model.position: none, model.relative: bias, model.relative_scale: 3}
  bias 10: {model.position: none, model.relative: bias, model.relative_scale: 10}
  bias 30: {model.position: none, model.relative: bias, model.relative_scale: 30}
size: 20
model:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, embed_dim: 96, depth: 4, num_heads: 3, mlp_ratio: 2}
  table_init: sincos
  mlp_init: fan_in
data:
  dataset: cifar10
  holdout: 0.1
  limit_val: 3000
  batch_size: 96
  crop_mode: squash
augment:
  crop_scale: 0.85
  crop_ratio: 1.1
optim:
  name: muon
  lr: 1e-2
  muon_momentum: 0.8
  weight_decay: 0.15
  schedule: linear
trainer:
  max_steps: 200
  precision: 32-true
  limit_val_batches: 1
sweep:
  sizes: [20]
