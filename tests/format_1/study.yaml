seeds: [0]
variants:
  table: {}
size: 28
model:
  name: vit_tiny_patch16_224
  args: {patch_size: 7, embed_dim: 8, depth: 2, num_heads: 2, mlp_ratio: 1}
  table_init: sincos
data: {dataset: fashion_sample, batch_size: 32, limit_train: 200, limit_val: 50}
resolution: {order: random}
optim: {name: muon, lr: 1e-2}
trainer: {max_epochs: 2}
sweep: {sizes: [14, 28], methods: [timm]}
