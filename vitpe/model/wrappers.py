"""What torch.compile, FSDP and activation checkpointing add to a weight's name."""

import re

_WRAPPERS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def unwrapped_name(name: str) -> str:
    return _WRAPPERS.sub("", name)
