"""Read the weights files that other training code saved, whatever module was around the ViT.

Start with `read_state_dict` in `reader.py`. It finds the ViTs in the file (`weight_sets.py`), chooses one and its head
(`heads.py`), and builds it from timm's keys (`timm_layout.py`) or transformers' (`transformers_layout.py`).
`hyperparameters.py` reads the settings that a script stored beside the weights.
"""
