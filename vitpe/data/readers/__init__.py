"""Read a dataset in any supported format into splits of images and labels.

Start at `dataset.read_dataset`, which takes three steps:

1. `dataset` locates the data and picks a reader. `named` downloads a dataset that goes by a name.
2. The reader returns a `Listing` for each split, which holds its images, and their labels as text. The readers are
   `folders` for image files, `shards` for Hugging Face datasets and WebDataset, and `torch_datasets` for a dataset
   that is in memory.
3. `assemble` applies any split or fold column, numbers the classes and returns a `DatasetSplits`.

The other modules serve step 2. A label file is a CSV, text, JSON Lines or parquet file with a row for each image.

- `image_folder` decides whether a folder's labels come from its class folders or from a label file.
- `label_files` finds label files, and matches their rows to images. `parsing` cuts them into cells.
- `label_columns` decides which columns hold the labels, and what their cells mean.
- `item_labels` reads a `Dataset`'s labels and class names.
- `split_detection` recognises the names of splits, and columns of splits, folds and groups.

One rule holds throughout: where two readings of the data would give different results, raise a `UserError` that shows
both and names the setting that decides between them.
"""
