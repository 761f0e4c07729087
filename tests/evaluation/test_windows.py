import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import vitpe
from tests.support.builders import save_timm, tiny_timm, tiny_vit
from vitpe.adaptation.targets import TargetStream
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_images
from vitpe.evaluation.windows import average_over_windows, infer_in_windows
from vitpe.utils.hardware import choose_hardware


@given(st.tuples(st.integers(1, 5), st.integers(1, 5)), st.tuples(st.integers(0, 9), st.integers(0, 9)))
def test_the_windows_cover_every_patch_and_put_it_back_in_its_place(native_grid, growth):
    model = tiny_vit(size=(4 * native_grid[0], 4 * native_grid[1]))
    grid = (native_grid[0] + growth[0], native_grid[1] + growth[1])
    images = 255 * torch.rand(2, 3, 4 * grid[0], 4 * grid[1])
    assert_close(average_over_windows(model, images, grid, lambda crop: F.avg_pool2d(crop, 4)), F.avg_pool2d(images, 4))


def test_a_side_that_is_shorter_than_a_window_is_stretched_to_one():
    features = average_over_windows(tiny_vit(), torch.ones(1, 3, 8, 48), (2, 12), lambda crop: F.avg_pool2d(crop, 4))
    assert_close(features, torch.ones(1, 3, 4, 12))


def test_window_features_are_timms_folded_together():
    source = save_timm(tiny_timm(num_classes=0), "source")
    oracle = timm.create_model(f"local-dir:{source}", pretrained=True, img_size=16).eval()
    model = vitpe.load(source)
    image = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)

    windows = F.unfold(model.preprocessing.normalize(image), 16, stride=8)[0].T.reshape(9, 3, 16, 16)
    (features,) = oracle.forward_intermediates(windows, indices=1, norm=True, intermediates_only=True)
    columns = features.flatten(1).T[None]
    expected = F.fold(columns, 8, 4, stride=2) / F.fold(torch.ones_like(columns), 8, 4, stride=2)
    assert_close(infer_in_windows(model, image, (8, 8), choose_hardware("cpu")), expected, atol=1e-4, rtol=1e-4)


def test_a_larger_student_is_trained_towards_the_windows(stripes):
    teacher = tiny_vit(classes=())
    student = vitpe.load(teacher, size=32, method="timm")
    config = DataConfig(dataset=str(stripes))
    hardware = choose_hardware("cpu")
    stream = TargetStream(teacher, student, read_images(config).train, config, hardware, dense=True, flip=False)
    targets, _ = stream.compute(0, 4)
    last_tokens = targets.tokens[:, -teacher.embed_dim :].float()
    assert_close(last_tokens, infer_in_windows(teacher, targets.images, (8, 8), hardware), atol=5e-3, rtol=5e-3)
