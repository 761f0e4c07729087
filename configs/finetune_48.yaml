# Take a run that was trained at 32 to 48, on its own data and with its own augmentation, for one GPU.
#   vitpe finetune runs/vit_small --config finetune_48.yaml
# Measured for 40 steps, from 6 epochs of vit_small.yaml: from 74.0% to 76.3% top-1 at 48, in 13 minutes on two cores.
#   vitpe finetune runs/vit_small --config finetune_48.yaml --trainer.max_steps 40 --trainer.compile true
# Unrun: all 10 epochs, and any GPU.
size: 48
trainer:
  max_epochs: 10
sweep:
  sizes: [32, 48, 64]
