"""The shipped configs that are written for a GPU, scaled down for a CPU."""

from tests.support.builders import slow, write_stripes
from vitpe.config.parsing import SHIPPED_CONFIG_DIR, read_config

GPU_RECIPES = sorted(path.name for path in SHIPPED_CONFIG_DIR.glob("*.yaml") if "for one GPU" in path.read_text())
QUICK_RECIPE = "vit_small.yaml"
# For `pytest.mark.parametrize`.
RECIPE_CASES = [name if name == QUICK_RECIPE else slow(name) for name in GPU_RECIPES]

_SMALL_MODEL = ["--model.args.embed_dim", 32, "--model.args.depth", 1, "--model.args.num_heads", 2]
# The tests' patch is a quarter of the one that the fine-tuning recipes were written for.
_MAX_FINETUNE_SIZE = 96


def write_recipe_dataset(root):
    """Write 105 training images, so that an epoch in batches of 10 ends in a short one."""
    return write_stripes(root, counts=(("train", 35), ("val", 1)))


def recipe_command(name, dataset, source):
    """Return the command that runs a recipe with its own sizes and augmentation, but on a small model.

    Args:
        name: One of `GPU_RECIPES`.
        dataset: From `write_recipe_dataset`.
        source: The weights that a fine-tuning recipe starts from.
    """
    flags = ["--config", name, "--data.dataset", dataset, "--data.classes", "null", "--data.workers", 0]
    flags += ["--sweep.sizes", "[16]", "--sweep.methods", "[timm]"]
    if name.startswith("finetune"):
        size = min(read_config(name)["size"], _MAX_FINETUNE_SIZE)
        return ["finetune", source, *flags, "--size", size, "--method", "timm"]
    return ["train", *flags, *_SMALL_MODEL]
