"""What a checkpoint of timm's `train.py` says of its model: it stores the script's command line."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from timm.data import resolve_data_config
from timm.models import get_pretrained_cfg

from vitpe.checkpoints.timm_reader import preprocessing_of
from vitpe.choices import ClassOrder
from vitpe.models.config import TRAINING_ARGS, Plain
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, parse_size
from vitpe.utils.settings import to_jsonable

# These are read from the tensors, or make no difference to a trained model.
_IGNORED = (
    *("img_size", "num_classes", "in_chans", "pos_embed", "dynamic_img_size", "dynamic_img_pad", "weight_init"),
    *("fix_init", "pretrained_cfg_overlay", "pretrained_strict", "pos_embed_grid_size", *TRAINING_ARGS),
)


@dataclass(frozen=True)
class TimmArguments:
    """`given` is empty for a file that another script wrote. `name` is None unless timm knows it."""

    name: str | None = None
    given: dict[str, Any] = field(default_factory=dict)

    @property
    def _model_kwargs(self) -> dict[str, Any]:
        return self.given.get("model_kwargs") or {}

    @property
    def model_args(self) -> dict[str, Plain]:
        pool = {"global_pool": self.given["gp"]} if self.given.get("gp") else {}
        return to_jsonable(pool | {key: value for key, value in self._model_kwargs.items() if key not in _IGNORED})

    @property
    def has_no_table(self) -> bool:
        return self._model_kwargs.get("pos_embed") in ("none", "")

    def table_size(self, name: str) -> Size | None:
        """The image size for which the table was made."""
        if "img_size" in self._model_kwargs:
            return parse_size(self._model_kwargs["img_size"])
        return None if self._model_kwargs.get("dynamic_img_size") else self.image_size(name)

    def image_size(self, name: str) -> Size | None:
        """The size of the images that it was trained on. None if that can only be the table's."""
        stated = self.given.get("img_size") or self.given.get("input_size")
        if stated or self._model_kwargs.get("dynamic_img_size"):
            return parse_size(self._data_config(name)["input_size"][1:])
        return None

    def preprocessing(self, name: str) -> Preprocessing:
        # timm converts an image to its mode, and no more. Hugging Face's data sets have turned it upright by then.
        is_upright = self._dataset.startswith(("hfds/", "hfids/"))
        found = preprocessing_of(self._data_config(name))
        return replace(found, orientation="upright" if is_upright else "stored", transparency="ignored")

    @property
    def multi_label(self) -> bool:
        return self.given.get("task") == "multilabel"

    @property
    def class_names(self) -> list[str]:
        """A multi-label run may name a field of its data for each class."""
        fields = str(self.given.get("target_key") or "").split(",")
        return fields if self.multi_label and len(fields) > 1 and not self.given.get("class_map") else []

    @property
    def class_order(self) -> ClassOrder | None:
        """How the script numbered the class folders. None where the data set brought numbers of its own."""
        if self.given.get("class_map"):
            return "listed"
        if not self.given or self._dataset.startswith(("hfds/", "hfids/", "tfds/", "wds/")):
            return None
        if self._dataset.startswith("torch/"):
            return "sorted" if self._dataset in ("torch/image_folder", "torch/folder") else None
        return "natural"

    def unfollowed(self, channels: int) -> list[str]:
        """Return a sentence for each argument that changes the answers, and that vitpe does not follow."""
        problems = []
        if self.given.get("naflex_loader"):
            problems.append("It was trained with --naflex-loader, on images of many shapes, and vitpe uses one.")
        mode = self.given.get("input_img_mode")
        if mode not in (None, {1: "L", 3: "RGB", 4: "RGBA"}.get(channels)):
            problems.append(f"It was trained with --input-img-mode {mode}, which vitpe does not convert images to.")
        return problems

    @property
    def _dataset(self) -> str:
        return str(self.given.get("dataset") or "").lower()

    def _data_config(self, name: str) -> dict[str, Any]:
        overlay = self._model_kwargs.get("pretrained_cfg_overlay") or {}
        return resolve_data_config(self.given, get_pretrained_cfg(self.name or name).to_dict() | overlay)


def read_timm_arguments(content: Any) -> TimmArguments:
    if not (isinstance(content, dict) and "state_dict" in content):
        return TimmArguments()
    given = vars(content["args"]) if isinstance(content.get("args"), Namespace) else content.get("args")
    if not (isinstance(given, dict) and isinstance(given.get("model"), str)):
        return TimmArguments()
    # Other scripts have arguments of the same names, which mean other things.
    if given["model"] != content.get("arch") and "state_dict_ema" not in content:
        return TimmArguments()
    name = given["model"].removeprefix("hf-hub:timm/").removeprefix("hf_hub:timm/")
    with suppress(RuntimeError):  # A tag that this timm lacks.
        return TimmArguments(name if get_pretrained_cfg(name) else None, given)
    return TimmArguments(None, given)
