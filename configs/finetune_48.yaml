# Take a run that was trained at 32 to 48, on its own data and with its own augmentation, for one GPU.
#   vitpe finetune runs/vit_small --config finetune_48.yaml
size: 48
trainer:
  max_epochs: 10
sweep:
  sizes: [32, 48, 64]
