"""Load a model from a SOURCE: a run, a weights file, a model folder, a timm name or a Hugging Face id.

Start with `read_source` in `load.py`. It finds out what a SOURCE is, and calls the reader for that format:

- `native.py`: vitpe's checkpoints and ONNX exports.
- `timm.py`: timm's names and folders, and Google's `.npz` files.
- `timm_model.py`: a timm model in memory.
- `transformers.py`: transformers' folders.
- `lora.py`: PEFT adapters.
- `state_dict/`: files that other training code saved.

Every reader makes a `ModelSpec` and a state dict, and ends in `build_source` in `source.py`. `pos_embed.py` loads and
saves a position embedding without the rest of its model.
"""
