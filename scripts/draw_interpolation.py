"""Draw docs/images/interpolation.svg: a model's position embedding on its grid, and interpolated to two others.

python scripts/draw_interpolation.py google/vit-base-patch16-224
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import vitpe
from vitpe.report.page import as_svg

SIZES = (96, 224, 384)


def main() -> None:
    """Draw the channel that varies most over the grid."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--out", type=Path, default=Path("docs/images/interpolation.svg"))
    options = parser.parse_args()

    model = vitpe.load(options.source)
    native_grid = model.grid_at(model.size)
    pos_embed = vitpe.to_timm(model).state_dict()["pos_embed"][0, model.num_prefix_rows :]
    channel = pos_embed[:, [int(pos_embed.var(dim=0).argmax())]]
    low, high = torch.aminmax(channel)

    figure = Figure(figsize=(7.5, 3), layout="constrained")
    for axes, size in zip(figure.subplots(1, len(SIZES)), SIZES, strict=True):
        grid = model.grid_at((size, size))
        values = vitpe.resize_table(channel, native_grid, grid, prefix=0).reshape(grid)
        axes.pcolormesh(values.flip(0), vmin=float(low), vmax=float(high), edgecolors="white", linewidth=0.4)
        origin = "learned" if grid == native_grid else "interpolated"
        axes.set(title=f"{size} px: {grid[0]}x{grid[1]}\n{origin}", aspect="equal")
        axes.set_axis_off()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_bytes(as_svg(figure))


if __name__ == "__main__":
    main()
