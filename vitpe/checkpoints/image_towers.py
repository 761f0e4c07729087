"""The image towers of transformers' CLIP and SigLIP, in timm's layout."""

import re
from collections.abc import Mapping
from typing import Any

import timm
from torch import Tensor

from vitpe.checkpoints.renaming import Converted, rename
from vitpe.models.config import Plain

# A config.json may leave out what has its default value.
_DEFAULTS = {
    "clip": {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "siglip": {"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
}
TOWER_TYPES = {kind: family for family in _DEFAULTS for kind in (family, f"{family}_vision_model")}
_SIZE_WORDS = {1024: "large", 1152: "so400m", 1280: "huge"}
_UNUSED = r"text_model\.|text_projection\.|logit_scale|logit_bias|.*position_ids"
# transformers' classifiers read the mean patch: CLIP's before the last norm, and SigLIP's without the attention pool.
_UNUSED_BY_A_MEAN = {"clip": r"|(vision_model\.)?post_layernorm\.", "siglip": r"|(vision_model\.)?head\."}
_MEAN_ARGS: dict[str, dict[str, Plain]] = {
    "clip": {"global_pool": "avg", "final_norm": False},
    "siglip": {"global_pool": "avg", "fc_norm": False},
}
# The name for a head of the user's on a tower's pooled output, where "classifier" would mean the mean patch.
POOLED_HEAD = "pooled_head"
TOWER_RENAMES = {
    r"^vision_model\.": "",
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^embeddings\.patch_embedding": "patch_embed.proj",
    r"^embeddings\.class_embedding": "cls_token",
    r"^pre_layrnorm": "norm_pre",
    r"^encoder\.layers\.": "blocks.",
    r"self_attn\.q_proj": "attn.query",
    r"self_attn\.k_proj": "attn.key",
    r"self_attn\.v_proj": "attn.value",
    r"self_attn\.out_proj": "attn.proj",
    r"layer_norm(\d)": r"norm\1",
    r"^post_layernorm": "norm",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.attention\.out_proj": "attn_pool.proj",
    r"^head\.layernorm": "attn_pool.norm",
    r"^head\.": "attn_pool.",
    rf"^(visual_projection|classifier|{POOLED_HEAD})": "head",
}


def tower_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The image tower's settings, with the whole model's class names."""
    own = config.get("vision_config_dict") or config.get("vision_config") or {}
    whole = {
        key: config[key]
        for key in ("model_type", "architectures", "id2label", "problem_type", "vitpe")
        if key in config
    }
    alone = config["model_type"].endswith("_vision_model")
    return _DEFAULTS[TOWER_TYPES[config["model_type"]]] | dict(config if alone else own) | whole


def read_tower(stored: Mapping[str, Tensor], config: Mapping[str, Any]) -> Converted:
    """The blocks' queries, keys and values are left apart."""
    family = TOWER_TYPES[config["model_type"]]
    classifies = "classifier.weight" in stored or "ForImageClassification" in str(config.get("architectures"))
    has_no_pool = family == "siglip" and not classifies and not config.get("vision_use_head", True)
    takes_mean = classifies or has_no_pool
    unused = _UNUSED + (_UNUSED_BY_A_MEAN[family] if takes_mean else "")
    dropped = [key for key in stored if re.match(unused, key)]
    state = rename({key: value for key, value in stored.items() if not re.match(unused, key)}, TOWER_RENAMES)

    for key in {"pos_embed", "cls_token"} & set(state):
        state[key] = state[key].reshape(1, -1, state[key].shape[-1])
    for part in ("weight", "bias"):
        if (joint := state.pop(f"attn_pool.attention.in_proj_{part}", None)) is not None:
            state[f"attn_pool.q.{part}"], state[f"attn_pool.kv.{part}"] = joint.tensor_split([len(joint) // 3])
    if projects := "visual_projection.weight" in stored:
        state["head.bias"] = state["head.weight"].new_zeros(len(state["head.weight"]))
    notes = ["It has no attention pool, so its output is the mean patch."] if has_no_pool else []
    args = _MEAN_ARGS[family] if takes_mean else {}
    return Converted(_timm_name(family, config), args, state, projects, dropped, notes)


def _timm_name(family: str, config: Mapping[str, Any]) -> str:
    """The family brings the layer norms' epsilon, which no argument can. The size in the name is only for people."""
    word = _SIZE_WORDS.get(config.get("hidden_size", 768), "base")
    alike = timm.list_models(f"vit_{word}_patch{config['patch_size']}_{family}_[0-9][0-9][0-9]")
    return next(iter(alike), f"vit_base_patch16_{family}_224")
