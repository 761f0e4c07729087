# The seven position schemes and the any-size recipe on CIFAR-10.
#   vitpe compare --config schemes.yaml --out studies/schemes
# It trains at 20 px, below the images' 32, so that a larger test size holds real detail.
# To train for longer, edit all three max_steps: a variant's keys win over a flag.
seeds: [0, 1, 2]
variants:
  learned_1d: {model.position: learned_1d}
  learned_2d: {model.position: learned_2d}
  sincos: {model.position: sincos}
  none: {model.position: none}
  rope: {model.position: none, model.relative: rope, model.rope: mixed}
  alibi: {model.position: none, model.relative: alibi, model.relative_scale: 32}
  bias: {model.position: none, model.relative: bias, model.relative_scale: 30}
  # The next two have cheaper steps, so they take more in the same time.
  learned_1d any size:
    resolution: {sizes: [12, 16, 20, 28], shares: [7, 2, 5, 6], max_patches: 25, order: random}
    augment.blur: 1.0
    trainer.max_steps: 480
  rope any size:
    model: {position: none, relative: rope, rope: mixed}
    resolution: {sizes: [12, 16, 20, 28], shares: [7, 2, 5, 6], max_patches: 25, order: random}
    augment.blur: 1.0
    trainer.max_steps: 480
size: 20
model:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, embed_dim: 96, depth: 4, num_heads: 3, mlp_ratio: 2}
  table_init: sincos
  mlp_init: fan_in
data:
  dataset: cifar10
  limit_val: 4000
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
  max_steps: 400
  precision: 32-true
  limit_val_batches: 1
sweep:
  sizes: [12, 16, 20, 28, 32]
