"""Parameter groups, the learning rate schedule, and Muon."""

import copy

import pytest
import torch
from timm.optim import Muon, param_groups_layer_decay
from torch import nn
from torch.testing import assert_close

import vitpe
from tests.support.builders import tiny_vit
from vitpe.config.schema import OptimConfig
from vitpe.models.param_groups import parameter_roles, parameters_with_roles
from vitpe.training.optim import MuonAdamW, create_optimizer, create_scheduler, orthogonalize

DECAYED_WEIGHTS = ("qkv.weight", "proj.weight", "fc1.weight", "fc2.weight", "head.weight")


@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("position", ["learned_1d", "learned_2d"])
def test_tables_and_prefix_tokens_get_no_weight_decay(position, name):
    model = tiny_vit(position=position, reg_tokens=2)
    before = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    create_optimizer(parameters_with_roles(model), OptimConfig(name=name, lr=0.1, weight_decay=0.5)).step()

    for key, value in model.state_dict().items():
        factor = 0.95 if key.endswith(DECAYED_WEIGHTS) else 1
        assert_close(value, before[key] * factor, msg=key)


@pytest.mark.parametrize("args", [{}, {"reg_tokens": 2, "pre_norm": True, "init_values": 0.1, "global_pool": "avg"}])
def test_layer_decay_and_weight_decay_are_timms_except_for_the_last_norm(args):
    model = tiny_vit(**args)
    roles = parameter_roles(model)
    timm_model = vitpe.to_timm(model)
    timm_names = {parameter: name for name, parameter in timm_model.named_parameters()}

    for group in param_groups_layer_decay(timm_model, 1.0, timm_model.no_weight_decay(), layer_decay=0.5):
        for parameter in group["params"]:
            name = timm_names[parameter]
            role = roles["position.weight" if name == "pos_embed" else f"backbone.{name}"]
            expected_scale = 1 if name.startswith("norm.") else group["lr_scale"]
            assert (role.kind == "matrix") == bool(group["weight_decay"]), name
            assert 0.5**role.depth == expected_scale, name


def test_layer_decay_holds_throughout_the_schedule():
    model = tiny_vit()
    config = OptimConfig(lr=1.0, layer_decay=0.5)
    optimizer = create_optimizer(parameters_with_roles(model), config)
    scheduler = create_scheduler(optimizer, config, total_steps=10)
    first_block, last_block = model.backbone.blocks
    head_to_table = [
        model.backbone.head.bias,
        last_block.mlp.fc1.weight,
        first_block.mlp.fc1.weight,
        model.position.weight,
    ]

    for _ in range(5):
        lr_by_parameter = {parameter: group["lr"] for group in optimizer.param_groups for parameter in group["params"]}
        lrs = [lr_by_parameter[parameter] for parameter in head_to_table]
        assert [lr / lrs[0] for lr in lrs] == pytest.approx([1, 0.5, 0.25, 0.125])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(("schedule", "middle", "end"), [("cosine", 0.5, 0), ("linear", 0.5, 0), ("constant", 1, 1)])
def test_the_learning_rate_warms_up_and_then_decays(schedule, middle, end):
    config = OptimConfig(warmup=0.2, schedule=schedule)
    optimizer = create_optimizer(parameters_with_roles(tiny_vit()), config)
    lr_factor = create_scheduler(optimizer, config, total_steps=100).lr_lambdas[0]
    assert [lr_factor(step) for step in (0, 9, 19, 60, 100)] == pytest.approx([0.05, 0.5, 1, middle, end])


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_orthogonalize_approaches_the_polar_factor(shape):
    matrices = torch.randn(3, *shape)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize(matrices) - left @ right, ord=2).max() < 0.35


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e4])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.005), (torch.bfloat16, 0.04)])
def test_orthogonalize_in_half_precision_is_near_float32_at_any_scale(dtype, tolerance, scale):
    matrices = scale * torch.randn(2, 48, 96)
    expected = orthogonalize(matrices)
    assert (orthogonalize(matrices, dtype) - expected).norm() < tolerance * expected.norm()


def test_muon_follows_timms():
    weight = nn.Parameter(torch.zeros(16, 48))
    optimizer = MuonAdamW([{"params": [weight], "muon": 1, "momentum": 0.8}], lr=0.01, weight_decay=0.1)
    timm_weight = nn.Parameter(torch.zeros(16, 48))
    timm_optimizer = Muon(
        [timm_weight],
        lr=0.01,
        weight_decay=0.1,
        momentum=0.8,
        nesterov=True,
        ns_coefficients="original",
        adjust_lr_fn="match_rms_adamw",
    )

    for _ in range(4):
        weight.grad = torch.randn(16, 48)
        timm_weight.grad = weight.grad.clone()
        optimizer.step()
        timm_optimizer.step()
    assert (weight - timm_weight).norm() < 0.05 * timm_weight.norm()


def test_queries_keys_values_and_the_patch_kernel_are_each_one_matrix_to_muon():
    model = tiny_vit(depth=1)
    qkv = model.backbone.blocks[0].attn.qkv.weight
    kernel = model.backbone.patch_embed.proj.weight
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    # In one matrix with the keys and values, these small gradients of the queries would stay small.
    qkv.grad[:32] *= 1e-3

    def copy_as_matrices(qkv_tensor, kernel_tensor):
        return [*qkv_tensor.clone().chunk(3), kernel_tensor.clone().flatten(1)]

    gradients = copy_as_matrices(qkv.grad, kernel.grad)
    old_matrices = copy_as_matrices(qkv, kernel)
    create_optimizer(parameters_with_roles(model), OptimConfig(name="muon", lr=1.0, weight_decay=0)).step()

    for old, new, gradient in zip(old_matrices, copy_as_matrices(qkv, kernel), gradients, strict=True):
        expected_update = 0.2 * max(gradient.shape) ** 0.5 * orthogonalize(gradient[None])[0]
        assert_close(old - new, expected_update, atol=1e-3, rtol=0)
