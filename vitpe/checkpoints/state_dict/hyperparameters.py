"""Read the plain values that a training script stored beside its weights, such as its arguments and class names."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from timm.data import resolve_data_config
from timm.models import get_pretrained_cfg

from vitpe.checkpoints.class_names import names_fit_head, names_in_order, with_class_names
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.timm import preprocessing_from_cfg
from vitpe.choices import ClassOrder
from vitpe.errors import UserError, first_few
from vitpe.models.config import TRAINING_ARGS, PlainValue
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, parse_size
from vitpe.utils.settings import to_jsonable

_MAX_DEPTH = 4
_CLASS_MAPPING_KEYS = (
    "class_to_idx",
    "idx_to_class",
    "class_to_index",
    "index_to_class",
    "label2id",
    "id2label",
    "class_map",
)
_CLASS_LIST_KEYS = ("classes", "class_names", "classnames", "label_names", "CLASSES")

# The `--model-kwargs` of timm's script that are read from the tensors, or make no difference to a trained model.
_IGNORED_MODEL_KWARGS = (
    "img_size",
    "num_classes",
    "in_chans",
    "pos_embed",
    "dynamic_img_size",
    "dynamic_img_pad",
    "weight_init",
    "fix_init",
    "pretrained_cfg_overlay",
    "pretrained_strict",
    "pos_embed_grid_size",
    *TRAINING_ARGS,
)
_HUGGING_FACE_DATASETS = ("hfds/", "hfids/")
_IMAGE_MODE_BY_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


# Any script


def find_setting(content: Any, *keys: str, depth: int = _MAX_DEPTH) -> Any:
    """Return the value that a checkpoint stores under any of these keys. None if it has none, or several that differ.

    Args:
        content: The checkpoint.
        keys: The names that scripts give the setting.
        depth: How many levels of nested settings to search, counting the checkpoint itself.
    """
    values = list(_iter_settings(content, keys, depth))
    if len({repr(value) for value in values}) == 1:
        return values[0]
    return None


def with_stored_normalization(preprocessing: Preprocessing, content: Any) -> Preprocessing:
    """Return the preprocessing with the mean and std that a checkpoint stores, if it has both for these channels."""
    mean = find_setting(content, "mean", "image_mean")
    std = find_setting(content, "std", "image_std")
    if _are_channel_values(mean, preprocessing.channels) and _are_channel_values(std, preprocessing.channels):
        return replace(preprocessing, mean=mean, std=std)
    return preprocessing


def apply_stored_class_names(source: Source, content: Any, path: Path) -> None:
    """Name the head's outputs by the classes that a checkpoint stores. A mapping to indices comes before a list."""
    spec = source.model.spec
    for keys in (_CLASS_MAPPING_KEYS, _CLASS_LIST_KEYS):
        stored = {names_in_order(value) for value in _iter_settings(content, keys, _MAX_DEPTH)}
        candidates = sorted(names for names in stored if names and names_fit_head(names, spec))
        if len(candidates) > 1:
            raise UserError(
                f"{path} stores its classes in several ways: {'; '.join(first_few(names) for names in candidates)}. "
                "Give those of its head, in order, with --model.classes."
            )
        if candidates:
            source.model.spec = with_class_names(spec, candidates[0])
            source.notes.append(f"Its classes are those that it stores: {first_few(source.model.classes)}.")
            return


def _iter_settings(content: Any, keys: tuple[str, ...], depth: int) -> Iterator[Any]:
    """Yield the value of each entry that has one of these keys, in a checkpoint or in its nested settings."""
    if isinstance(content, Namespace):
        content = vars(content)
    if not isinstance(content, dict) or depth == 0:
        return
    for key, value in content.items():
        if key in keys and value is not None:
            yield value
        else:
            yield from _iter_settings(value, keys, depth - 1)


def _are_channel_values(values: Any, channels: int) -> bool:
    """Return whether a stored value is one number from 0 to 1 for each channel."""
    if not isinstance(values, list | tuple) or len(values) != channels:
        return False
    return all(isinstance(value, int | float) and 0 <= value <= 1 for value in values)


# timm's train.py


@dataclass(frozen=True)
class TimmTrainArgs:
    """The command line of timm's `train.py`, which its checkpoints store.

    The methods take the `name` of the architecture that is being built, whose defaults apply if timm does not know
    the stored one.

    Attributes:
        model_name: The architecture that was trained. None unless timm knows it.
        args: The parsed arguments. Empty for a file that another script wrote.
    """

    model_name: str | None = None
    args: dict[str, Any] = field(default_factory=dict)

    @property
    def model_args(self) -> dict[str, PlainValue]:
        """The arguments with which the model was built, as a spec holds them."""
        model_args = {}
        if self.args.get("gp"):
            model_args["global_pool"] = self.args["gp"]
        model_args |= {key: value for key, value in self._model_kwargs.items() if key not in _IGNORED_MODEL_KWARGS}
        return to_jsonable(model_args)

    @property
    def has_no_table(self) -> bool:
        """Whether the model was built without a position embedding."""
        return self._model_kwargs.get("pos_embed") in ("none", "")

    @property
    def multi_label(self) -> bool:
        """Whether each output has a sigmoid of its own."""
        return self.args.get("task") == "multilabel"

    @property
    def class_names(self) -> list[str]:
        """The classes of a multi-label run that names a field of its dataset for each. Empty for any other run."""
        target_keys = str(self.args.get("target_key") or "").split(",")
        if self.multi_label and len(target_keys) > 1 and not self.args.get("class_map"):
            return target_keys
        return []

    @property
    def class_order(self) -> ClassOrder | None:
        """How the script numbered the class folders. None where the dataset brought numbers of its own."""
        if self.args.get("class_map"):
            return "listed"
        if self._dataset in ("torch/image_folder", "torch/folder"):
            return "sorted"
        if not self.args or self._dataset.startswith((*_HUGGING_FACE_DATASETS, "tfds/", "wds/", "torch/")):
            return None
        return "natural"

    def table_size(self, name: str) -> Size | None:
        """Return the image size for which the table was made, if the arguments say."""
        if "img_size" in self._model_kwargs:
            return parse_size(self._model_kwargs["img_size"])
        if self._model_kwargs.get("dynamic_img_size"):
            return None
        return self.image_size(name)

    def image_size(self, name: str) -> Size | None:
        """Return the size of the images that the model was trained on. None if that can only be the table's."""
        if self.args.get("img_size") or self.args.get("input_size") or self._model_kwargs.get("dynamic_img_size"):
            return parse_size(self._data_config(name)["input_size"][1:])
        return None

    def preprocessing(self, name: str) -> Preprocessing:
        """Return the preprocessing with which the script validated."""
        # timm converts an image to its mode, and no more. Hugging Face's datasets have turned it upright by then.
        is_upright = self._dataset.startswith(_HUGGING_FACE_DATASETS)
        preprocessing = preprocessing_from_cfg(self._data_config(name))
        return replace(preprocessing, orientation="upright" if is_upright else "stored", transparency="ignored")

    def unsupported(self, channels: int) -> list[str]:
        """Return a sentence for each argument that changes the outputs, and that vitpe does not follow."""
        problems = []
        if self.args.get("naflex_loader"):
            problems.append("It was trained with --naflex-loader, on images of many shapes, and vitpe uses one.")
        mode = self.args.get("input_img_mode")
        if mode is not None and mode != _IMAGE_MODE_BY_CHANNELS.get(channels):
            problems.append(f"It was trained with --input-img-mode {mode}, which vitpe does not convert images to.")
        return problems

    @property
    def _model_kwargs(self) -> dict[str, Any]:
        return self.args.get("model_kwargs") or {}

    @property
    def _dataset(self) -> str:
        return str(self.args.get("dataset") or "").lower()

    def _data_config(self, name: str) -> dict[str, Any]:
        overlay = self._model_kwargs.get("pretrained_cfg_overlay") or {}
        pretrained_cfg = get_pretrained_cfg(self.model_name or name).to_dict() | overlay
        return resolve_data_config(self.args, pretrained_cfg)


def read_timm_train_args(content: Any) -> TimmTrainArgs:
    """Return the arguments in a checkpoint of timm's `train.py`, or empty ones for any other file."""
    if not (isinstance(content, dict) and "state_dict" in content):
        return TimmTrainArgs()
    args = content.get("args")
    if isinstance(args, Namespace):
        args = vars(args)
    if not (isinstance(args, dict) and isinstance(args.get("model"), str)):
        return TimmTrainArgs()
    # Other scripts have arguments of the same names, which mean other things.
    if args["model"] != content.get("arch") and "state_dict_ema" not in content:
        return TimmTrainArgs()

    name = args["model"].removeprefix("hf-hub:timm/").removeprefix("hf_hub:timm/")
    try:
        is_known = get_pretrained_cfg(name) is not None
    except RuntimeError:  # A tag that this timm lacks.
        is_known = False
    return TimmTrainArgs(name if is_known else None, args)
