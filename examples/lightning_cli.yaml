# Settings for lightning_cli.py. `fit --help` lists them all.
seed_everything: 0
model:
  model:
    class_path: vitpe.create_model
    init_args:
      name: facebook/dinov2-small
      pretrained: true
      size: 112
  layer_decay: 0.75
data:
  batch_size: 32
  augment:
    flip: 0.5
trainer:
  max_epochs: 3
