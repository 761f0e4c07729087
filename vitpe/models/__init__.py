"""The model: a timm ViT whose position embedding is handled by vitpe, so that it runs at any size.

Start with `ViT` in `vit.py`. A `ModelSpec` (`spec.py`) describes one, `backbone.py` builds its timm module, and an
`Adapter` (`adapters.py`) gives that module's parts the same names for every timm class. `resize.py` changes a model's
resolution, and `timm_args.py` reads a timm module's arguments from its layers. Nothing is imported here, because
`--help` imports `config.py` and must not wait for torch.
"""
