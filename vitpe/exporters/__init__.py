"""Export a model to timm, ONNX or transformers, so that it runs without vitpe.

Start with `export` in export.py, which shows the whole job. timm.py, onnx.py and transformers.py each write one format,
and formats.py lists them. card.py writes the model card, and verification.py runs the card's code against the model.
"""
