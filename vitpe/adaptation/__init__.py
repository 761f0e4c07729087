"""Teaching a model, at a new size, what it makes of the same images at its native size."""
