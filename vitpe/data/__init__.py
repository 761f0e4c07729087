"""From a dataset on disk to batches of tensors. This package imports no model.

Start at `datamodule.ImageDataModule`, which puts these steps together:

1. `readers` lists a dataset's images and labels as the splits of `split`. `storage` holds each split's images.
2. `holdout` chooses what is trained on and what is scored, and `leakage` keeps the two apart. Both identify images by
   the hashes of `hashing`. `classes` matches the dataset's classes to a model's outputs.
3. `decode` turns a file into pixels, with `high_bit_depth` for TIFFs and 16-bit PNGs. `value_range` checks that the
   pixels will come out right, and `cache` keeps them in memory or on disk.
4. `sampler` says which images each step sees. `train_batches` makes those batches with `augment` and `resize`, and
   `eval_batches` the ones that are scored. Both run in the processes of `workers`, and `loader` serves them.

A user's `Dataset` is a token of `in_memory` in the settings, and `dataset_items` reads its images. `user_transform`
runs their transform in place of `augment`. `summary` is `vitpe check`.
"""
