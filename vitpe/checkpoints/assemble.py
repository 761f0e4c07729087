"""From a spec and tensors to a model, refusing whatever would leave it partly random."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vitpe.checkpoints.integrity import require_finite_weights
from vitpe.checkpoints.source import Source
from vitpe.errors import UserError, first_few
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT

# Parts of pretraining or of another task, on which the model's output does not depend.
_SPARE = ("decoder", "mask_token", "head.", "head_dist.", "pooler.", "classifier.")


def blocks_on_meta(state: Mapping[str, Tensor], without_blocks: bool) -> dict[str, Tensor]:
    """If asked, keep only the shapes of the blocks' tensors, which are nearly all of a file."""
    unread = ("blocks.", "backbone.blocks.") if without_blocks else ()
    return {key: value.to("meta") if key.startswith(unread) else value for key, value in state.items()}


def assemble(spec: ModelSpec, state: Mapping[str, Tensor], origin: object) -> Source:
    """`state` has vitpe's own keys."""
    on_meta = any(value.is_meta for value in state.values())
    # With no memory until the shapes are known to fit, so that a small file cannot ask for a huge model.
    with torch.device("meta"):
        model = ViT(spec, weight_init="skip")
    wanted = model.state_dict()

    def refuse(problem: str, keys: list[str]) -> None:
        if keys:
            raise UserError(
                f"{origin} does not fit {spec.name}: it {problem} {first_few(keys)}. "
                "If the file is whole, give the architecture that made it, with --model.name and --model.args."
            )

    def shape(key: str) -> str:
        return f"{_timm_key(key)} ({list(state[key].shape)}, not {list(wanted[key].shape)})"

    extra = [_timm_key(key) for key in state if key not in wanted]
    refuse("lacks", [_timm_key(key) for key in wanted if key not in state])
    refuse("has another shape for", [shape(key) for key in wanted if state[key].shape != wanted[key].shape])
    refuse("also holds", [key for key in extra if not key.startswith(_SPARE)])
    require_finite_weights({_timm_key(key): state[key] for key in wanted}, origin)
    model = model if on_meta else ViT(spec, weight_init="skip")
    model.load_state_dict({key: state[key].to(wanted[key].dtype) for key in wanted}, assign=on_meta)
    return Source(model.eval(), dropped=extra)


def assemble_from_timm_keys(spec: ModelSpec, state: Mapping[str, Tensor], origin: object) -> Source:
    renamed = {"position.weight" if key == "pos_embed" else f"backbone.{key}": value for key, value in state.items()}
    return assemble(spec, renamed, origin)


def _timm_key(key: str) -> str:
    return "pos_embed" if key == "position.weight" else key.removeprefix("backbone.")
