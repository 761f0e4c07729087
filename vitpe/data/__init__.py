"""Data sets, class maps, decoding, batched augmentation and the DataModule."""
