"""Scoring models across image sizes and resizing methods, choosing a method, and predicting.

Start with `evaluate.evaluate`, which is the whole of `vitpe eval`. In the order that it uses them:

- `seen_images` chooses images that the models have not learned from.
- `auto` plans each resize, and is the `auto` method.
- `sweep` runs every size and method in one pass over the images, by way of `inference`.
- `metrics` and `intervals` turn the outputs into the rows of `results`.
- `selection` chooses the row to use at each size, and `recommend` words that and suggests the next command.
- `error_analysis` and `visualize` show where the model is wrong.
- `report` prints all that, and writes the files.

`predict` is `vitpe.predict`, on the images of `prediction_inputs`. `prediction_files` makes the command of it.
`load` is `vitpe.load`.
"""
