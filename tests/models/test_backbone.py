import pytest

from vitpe.errors import UserError
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("vit_smal_patch16_224", {}, "Did you mean vit_small_patch16_224"),
        ("resnet18", {}, "not a timm VisionTransformer"),
        ("swin_tiny_patch4_window7_224", {}, "swin_tiny.* within windows"),
        ("samvit_base_patch16", {}, "within windows"),
        ("hiera_tiny_224", {}, "within windows"),
        ("vit_tiny_patch16_224", {"dept": 2}, "Did you mean depth"),
        ("vit_tiny_patch16_224", {"checkpoint_path": "x.pth"}, "Unknown key"),
        ("vit_tiny_patch16_224", {"img_size": 32}, "Set size"),
        ("vit_tiny_patch16_224", {"num_heads": 5}, "divisible"),
    ],
)
def test_a_wrong_architecture_is_refused_with_its_cause(name, args, message):
    with pytest.raises(UserError, match=message):
        ViT(ModelSpec(name, (32, 32), args))
