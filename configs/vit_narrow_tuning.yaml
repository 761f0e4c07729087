# A search over augmentation, learning rate and weight decay, with a 0.3M-parameter ViT and a holdout.
#   vitpe compare --config vit_narrow_tuning.yaml --out studies/narrow
seeds: [0]
variants:
  base: {}
  no policy: {augment.policy: none}
  rand: {augment.policy: rand}
  crop 0.8: {augment.crop_scale: 0.8}
  mix: {augment: {mixup: 0.8, cutmix: 1.0, mix_prob: 0.5}}
  heavy: {augment: {erase: 0.25, mixup: 0.8, cutmix: 1.0, mix_prob: 0.5}, model.drop_path: 0.1}
  all patches: {augment.patch_drop: 0}
  grow 0.75: {resolution.grow_from: 0.75}
  lr 2e-3: {optim.lr: 2e-3}
  lr 8e-3: {optim.lr: 8e-3}
  decay 0.03: {optim.weight_decay: 0.03}
  decay 0.3: {optim.weight_decay: 0.3}
  joined: {augment: {policy: rand, crop_scale: 0.8}, optim: {lr: 8e-3, weight_decay: 0.2}}
  joined lr 1.6e-2: {augment: {policy: rand, crop_scale: 0.8}, optim: {lr: 1.6e-2, weight_decay: 0.1}}
  joined decay 0.5: {augment: {policy: rand, crop_scale: 0.8}, optim: {lr: 8e-3, weight_decay: 0.5}}
  joined 6 heads:
    augment: {policy: rand, crop_scale: 0.8}
    optim: {lr: 8e-3, weight_decay: 0.2}
    model.args.num_heads: 6
  joined mean pool:
    augment: {policy: rand, crop_scale: 0.8}
    optim: {lr: 8e-3, weight_decay: 0.2}
    model.args.global_pool: avg
size: 32
model:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, embed_dim: 96, depth: 4, num_heads: 3, mlp_ratio: 2}
  table_init: sincos
  mlp_init: fan_in
data:
  dataset: cifar10
  holdout: 0.1
  limit_train: 10000
  batch_size: 128
  crop_mode: squash
augment:
  crop_scale: 0.6
  policy: trivial
  patch_drop: 0.25
resolution:
  grow_from: 0.5
optim:
  name: muon
  lr: 4e-3
  muon_momentum: 0.9
  weight_decay: 0.1
  schedule: linear
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 20
  limit_val_batches: 1
  log_every_n_steps: 50
sweep:
  sizes: [32]
