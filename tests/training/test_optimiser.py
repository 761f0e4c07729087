import copy

import pytest
import torch
from timm.optim import Muon
from torch.testing import assert_close

from tests.support.builders import tiny_vit
from vitpe.config.schema import OptimConfig
from vitpe.models.param_groups import parameters_with_roles
from vitpe.training.optim import MuonAdamW, create_optimizer, create_scheduler, orthogonalize


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("position", ["learned_1d", "learned_2d"])
def test_tables_and_prefix_tokens_do_not_decay(position, name):
    model = tiny_vit(position=position, reg_tokens=2)
    before = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    create_optimizer(parameters_with_roles(model), OptimConfig(name=name, lr=0.1, weight_decay=0.5)).step()
    for key, value in model.state_dict().items():
        decays = key.endswith(("qkv.weight", "proj.weight", "fc1.weight", "fc2.weight", "head.weight"))
        assert_close(value, before[key] * (0.95 if decays else 1), msg=key)


def test_real_rates_halve_per_level_throughout_the_schedule():
    model, config = tiny_vit(), OptimConfig(lr=1.0, layer_decay=0.5)
    optimiser = create_optimizer(parameters_with_roles(model), config)
    schedule, backbone = create_scheduler(optimiser, config, 10), model.backbone
    levels = [backbone.head.bias, *(block.mlp.fc1.weight for block in backbone.blocks[::-1]), model.position.weight]
    for _ in range(5):
        rates = {id(parameter): group["lr"] for group in optimiser.param_groups for parameter in group["params"]}
        assert [rates[id(level)] / rates[id(levels[0])] for level in levels] == pytest.approx([1, 0.5, 0.25, 0.125])
        optimiser.step()
        schedule.step()


@pytest.mark.parametrize(("kind", "middle", "end"), [("cosine", 0.5, 0), ("linear", 0.5, 0), ("constant", 1, 1)])
def test_the_rate_warms_up_then_falls(kind, middle, end):
    config = OptimConfig(warmup=0.2, schedule=kind)
    factor = create_scheduler(create_optimizer(parameters_with_roles(tiny_vit()), config), config, 100).lr_lambdas[0]
    assert [factor(step) for step in (0, 9, 19, 60, 100)] == pytest.approx([0.05, 0.5, 1, middle, end])


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_orthogonalising_approaches_the_polar_factor(shape):
    matrices = torch.randn(3, *shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize(matrices) - left @ right, 2).max() < 0.35


def test_muon_follows_timms():
    ours, theirs = (torch.nn.Parameter(torch.zeros(16, 48)) for _ in range(2))
    optimisers = (
        MuonAdamW([{"params": [ours], "muon": 1, "momentum": 0.8}], lr=0.01, weight_decay=0.1),
        Muon(
            [theirs],
            lr=0.01,
            weight_decay=0.1,
            momentum=0.8,
            nesterov=True,
            ns_coefficients="original",
            adjust_lr_fn="match_rms_adamw",
        ),
    )
    for _ in range(4):
        ours.grad = torch.randn(16, 48)
        theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_queries_keys_values_and_the_patch_kernel_are_each_one_matrix_to_muon():
    model = tiny_vit(depth=1)
    before = copy.deepcopy(model).backbone
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    qkv, kernel = model.backbone.blocks[0].attn.qkv.weight, model.backbone.patch_embed.proj.weight
    qkv.grad[:32] *= 1e-3
    gradients = [*qkv.grad.clone().chunk(3), kernel.grad.clone().flatten(1)]
    create_optimizer(parameters_with_roles(model), OptimConfig(name="muon", lr=1.0, weight_decay=0)).step()
    steps = [*(before.blocks[0].attn.qkv.weight - qkv).chunk(3), (before.patch_embed.proj.weight - kernel).flatten(1)]
    for step, gradient in zip(steps, gradients, strict=True):
        assert_close(step, 0.2 * max(step.shape) ** 0.5 * orthogonalize(gradient[None])[0], atol=1e-3, rtol=0)
