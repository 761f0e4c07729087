"""`vitpe.adapt`: self-distillation from a model at its native size into the same model at another size.

Start at `adapt.py`. `distill.py` runs the fit, `module.py` has the loss, and `data.py` makes the teacher's targets.
"""
