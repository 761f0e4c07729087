"""vitpe's own ONNX exports, opened again."""

import json
from dataclasses import replace
from pathlib import Path

from vitpe.checkpoints import native
from vitpe.checkpoints.assemble import assemble
from vitpe.checkpoints.integrity import damaged
from vitpe.checkpoints.onnx_weights import collect_weights
from vitpe.checkpoints.scores import own_score
from vitpe.checkpoints.source import Source
from vitpe.errors import UserError, check_format, import_extra
from vitpe.models.spec import FORMAT, ModelSpec


def read_onnx(path: Path) -> Source:
    onnx_ir = import_extra("onnx_ir", "onnx", f"{path} is an ONNX model, and opening it")
    try:
        model = onnx_ir.load(path)
    except Exception as error:  # protobuf and onnx_ir each have errors of their own.
        raise damaged(path, "truncated, damaged or not an ONNX model") from error
    hint = "Give the model that it was exported from."
    if native.KEY not in model.metadata_props:
        raise UserError(f"{path} is an ONNX model that does not describe its weights as vitpe's exports do. {hint}")
    description = json.loads(model.metadata_props[native.KEY])
    check_format(description, FORMAT, path)
    changed = UserError(f"{path} is an ONNX export whose weights have changed since, as by quantising. {hint}")
    try:
        state = collect_weights(description["tensors"], model.graph)
    except KeyError:
        raise changed from None
    source = assemble(ModelSpec.from_dict(description["model"]), state, path)
    if source.model.checksum() != description["checksum"]:
        raise changed
    scores = own_score(source.model, description["score"])
    source.model.provenance = replace(native.stored_provenance(description), scores=scores)
    return source
