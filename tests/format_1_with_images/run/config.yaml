size: 16
seed: 0
out: run
source: null
method: null
tune: all
new_head: false
model:
  name: vit_tiny_patch16_224
  args:
    patch_size: 4
    embed_dim: 8
    depth: 1
    num_heads: 2
    mlp_ratio: 1
  grid: null
  weights: null
  position: learned_1d
  relative: none
  rope: axial
  offsets: stretch
  relative_scale: 1.0
  combine: concat
  table_init: normal
  table_scale: null
  mlp_init: timm
  drop_path: null
data:
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  crop_pct: 1.0
  crop_mode: center
  interpolation: bicubic
  channels: null
  value_range: null
  dataset: images
  root: ~/.cache/vitpe
  classes: null
  holdout: 0.2
  limit_train: null
  limit_val: null
  seed: 0
  batch_size: 16
  workers: null
  memory_gb: 2.0
  cache: null
  cache_side: null
  label_file: null
  file_column: null
  label_column: null
  label_separator: null
  multi_label: null
  split_column: true
  balance: none
  max_unreadable: 0.2
augment:
  crop_scale: 0.7
  crop_ratio: 1.25
  flip: 0.0
  policy: none
  magnitude: 9.0
  operations: 2
  blur: 0.0
  erase: 0.0
  mixup: 0.0
  cutmix: 0.0
  mix_prob: 1.0
  patch_drop: 0.0
resolution:
  grow_from: 1.0
  sizes: null
  shares: null
  range: null
  aspect: 1.0
  order: even
  batch_follows: false
  max_patches: null
  val_sizes: null
optim:
  name: adamw
  lr: 0.01
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.99
  muon_momentum: 0.95
  warmup: 0.05
  schedule: cosine
  layer_decay: 1.0
  label_smoothing: 0.1
  ema_decay: 0.0
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  max_epochs: 4
  max_steps: -1
  max_time: null
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  check_val_every_n_epoch: 1
  limit_train_batches: null
  limit_val_batches: null
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  logger: csv
  deterministic: false
  benchmark: null
  detect_anomaly: false
  profiler: null
  enable_progress_bar: true
  compile: auto
  gradient_checkpointing: false
  checkpoint_minutes: 5.0
  cuda_graphs: false
sweep:
  sizes:
  - 16
  methods:
  - timm
