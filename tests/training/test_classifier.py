"""`vitpe.Classifier` in a Trainer, with loaders, callbacks and loggers that are not vitpe's."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import vitpe
from tests.support.builders import create_tiny, own_trainer, read_csv, shake, tiny_timm
from tests.support.stored import STORED
from tests.training.helpers import random_loader

NUM_VAL_IMAGES = 20


def fit_and_save(module, **trainer_args):
    """Fit on noise, write saved.ckpt, and return the Trainer."""
    trainer = own_trainer(**trainer_args)
    trainer.fit(module, random_loader(), random_loader(NUM_VAL_IMAGES))
    trainer.save_checkpoint("saved.ckpt")
    return trainer


def assert_same_table(model, other_model):
    assert torch.equal(model.position.weight, other_model.position.weight)


# Steps


def test_a_step_is_that_of_a_plain_adamw_loop():
    model = shake(create_tiny())
    reference = copy.deepcopy(model).train()
    fit_and_save(vitpe.Classifier(model, lr=0.01, weight_decay=0, warmup=0, schedule="constant", label_smoothing=0.2))

    optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, betas=(0.9, 0.99), weight_decay=0)
    for images, labels in random_loader():
        optimizer.zero_grad()
        F.cross_entropy(reference(images), labels, label_smoothing=0.2).backward()
        optimizer.step()
    assert_close(model.eval()(images), reference.eval()(images), atol=1e-3, rtol=0)


def learning_rates(loader, **trainer_args):
    """Return the learning rate of each step of a linear decay from 1e-3."""
    lrs = []

    def record_lr(trainer, module, optimizer):
        lrs.append(optimizer.param_groups[0]["lr"])

    module = vitpe.Classifier(create_tiny(), lr=1e-3, warmup=0, schedule="linear")
    own_trainer(callbacks=[LambdaCallback(on_before_optimizer_step=record_lr)], **trainer_args).fit(module, loader)
    return lrs


def test_the_learning_rate_decays_over_the_trainers_steps():
    lrs = learning_rates(random_loader(), max_epochs=2, accumulate_grad_batches=2)
    assert lrs == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


def test_without_a_known_length_the_learning_rate_is_constant():
    with pytest.warns(UserWarning, match="no known length"):
        assert learning_rates(itertools.islice(random_loader(), 2)) == [1e-3, 1e-3]


@pytest.mark.parametrize(("algorithm", "norm_order"), [("norm", 2), ("value", torch.inf)])
def test_gradients_are_clipped_as_the_trainer_says(algorithm, norm_order):
    trainer = fit_and_save(
        vitpe.Classifier(create_tiny()),
        max_steps=1,
        gradient_clip_val=1e-3,
        gradient_clip_algorithm=algorithm,
        precision="bf16-mixed",
    )
    # After one step, Adam's first moment is a tenth of the gradient.
    gradient = torch.cat([state["exp_avg"].flatten() for state in trainer.optimizers[0].state.values()]) / 0.1
    assert gradient.norm(norm_order).item() == pytest.approx(1e-3, rel=1e-3)


def patches_per_step(**classifier_args):
    """Return how many patches the blocks see in each step of a fit on 16x16 images."""
    counts = []

    def record_patches(block, inputs, tokens):
        counts.append(tokens.shape[1] - 1)

    module = vitpe.Classifier(create_tiny(), **classifier_args)
    module.model.backbone.blocks[1].register_forward_hook(record_patches)
    own_trainer(max_epochs=4).fit(module, random_loader())
    return counts


def test_grow_from_resizes_the_batches_from_small_to_large():
    counts = patches_per_step(resolution={"grow_from": 0.5})
    assert counts == sorted(counts)
    assert set(counts) == {4, 9, 16}


def test_several_sizes_are_mixed_over_the_steps():
    counts = patches_per_step(resolution={"sizes": [8, "8x24"]})
    assert counts != sorted(counts)
    assert set(counts) == {4, 12}


def test_patch_drop_and_max_patches_leave_patches_out():
    assert set(patches_per_step(patch_drop=0.25)) == {12}
    assert set(patches_per_step(resolution={"sizes": [8, 32], "max_patches": 10})) == {4, 10}


def test_it_predicts_with_or_without_labels():
    module = vitpe.Classifier(shake(create_tiny()))
    labelled = random_loader()
    images = labelled.dataset.tensors[0]
    for loader in (labelled, DataLoader(images, batch_size=7)):
        assert_close(torch.cat(own_trainer().predict(module, loader)), module.eval()(images))


# Lightning's callbacks and loggers


def test_it_works_with_early_stopping_and_the_csv_logger():
    trainer = fit_and_save(
        vitpe.Classifier(create_tiny(), lr=0),
        callbacks=[EarlyStopping("val_loss", patience=1)],
        logger=CSVLogger("logs", name="", version=""),
        max_epochs=9,
        log_every_n_steps=1,
        enable_progress_bar=True,
    )
    assert trainer.current_epoch == 2
    assert set(read_csv("logs/metrics.csv")[0]) >= {"train_loss", "val_loss", "val_top1", "val_top5"}
    assert trainer.lightning_module.hparams.lr == 0
    assert "weight_decay: 0.05" in Path("logs/hparams.yaml").read_text()


def test_commands_open_a_model_checkpoint_but_ask_for_its_normalization(cli, stripes):
    module = vitpe.Classifier(create_tiny())
    checkpointer = ModelCheckpoint("checkpoints", monitor="val_top1", mode="max")
    fit_and_save(module, callbacks=[checkpointer], enable_checkpointing=True)
    path = checkpointer.best_model_path
    images = torch.randn(2, 3, 24, 16)
    assert_close(vitpe.load(path)(images), module.eval()(images))

    evaluate = ("eval", path, "--data.dataset", stripes, "--sizes", 16)
    assert "--data.mean and --data.std" in cli.refusal(*evaluate)
    assert "--data.mean and --data.std" in cli.refusal("export", path, "--out", "exported")
    assert "Top-1" in cli(*evaluate, "--data.mean", "[0,0,0]", "--data.std", "[1,1,1]").out


def test_weights_train_once_a_callback_unfreezes_them():
    model = create_tiny()
    model.position.requires_grad_(False)
    initial_table = model.position.weight.clone()

    def unfreeze_after_one_epoch(trainer, module):
        model.position.requires_grad_(trainer.current_epoch > 0)

    callbacks = [LambdaCallback(on_train_epoch_start=unfreeze_after_one_epoch)]
    fit_and_save(vitpe.Classifier(model), callbacks=callbacks, max_epochs=1)
    assert torch.equal(model.position.weight, initial_table)
    fit_and_save(vitpe.Classifier(model), callbacks=callbacks, max_epochs=2)
    assert not torch.equal(model.position.weight, initial_table)


def test_a_dry_run_does_not_give_a_new_model_the_learning_rate_of_a_fine_tune():
    model = create_tiny()
    fit_and_save(vitpe.Classifier(model))
    assert vitpe.Classifier(model).hparams.lr == 1e-3


# Checkpoints


@pytest.mark.parametrize(
    "classifier_args", [{}, {"ema_decay": 0.9, "name": "muon", "patch_drop": 0.3, "resolution": {"sizes": [8, 16]}}]
)
def test_a_checkpoint_needs_nothing_else(classifier_args):
    module = vitpe.Classifier(create_tiny(position="learned_2d", relative="rope"), lr=0.01, **classifier_args)
    fit_and_save(module)
    loaded = vitpe.Classifier.load_from_checkpoint("saved.ckpt")
    assert loaded.hparams == module.hparams

    images = torch.randn(2, 3, 16, 16)
    for model in (loaded, loaded.model, module.model, vitpe.load("saved.ckpt")):
        assert torch.equal(model.eval()(images), module.eval()(images))
    assert vitpe.Classifier.load_from_checkpoint("saved.ckpt", lr=0.5).hparams.lr == 0.5


def test_a_runs_checkpoint_of_any_format_opens_as_a_module(trained):
    for path in (trained / "best.ckpt", STORED / "stopped/last.ckpt"):
        module = vitpe.Classifier.load_from_checkpoint(path).eval()
        images = torch.randn(1, 3, *module.model.size)
        assert torch.equal(module(images), vitpe.load(path)(images))


# Under force_eager, torch.compile wraps the model as it always does, but traces nothing.
@pytest.mark.parametrize("stance", ["force_eager", pytest.param("default", marks=pytest.mark.slow)])
def test_a_compiled_model_keeps_its_keys(stance):
    model = create_tiny()
    with torch.compiler.set_stance(stance):
        fit_and_save(vitpe.Classifier(torch.compile(model, backend="eager")))
        assert_same_table(vitpe.load("saved.ckpt"), model)

        module = vitpe.Classifier(model)
        module.model = torch.compile(model, backend="eager")
        fit_and_save(module)
        assert_same_table(vitpe.Classifier.load_from_checkpoint("saved.ckpt").model, model)


# The moving average


def test_the_ema_is_validated_and_is_what_a_fit_ends_with():
    module = vitpe.Classifier(create_tiny(), lr=0.05, ema_decay=0.9)
    raw_tables = []

    def record_table(trainer, module):
        raw_tables.append(module.model.position.weight.clone())

    trainer = fit_and_save(module, callbacks=[LambdaCallback(on_train_epoch_end=record_table)])
    assert not torch.equal(module.model.position.weight, raw_tables[-1])
    images, labels = random_loader(NUM_VAL_IMAGES).dataset.tensors
    assert_close(trainer.callback_metrics["val_loss"].float(), F.cross_entropy(module.model.eval()(images), labels))


def test_outside_a_fit_the_ema_leaves_the_users_weights_alone():
    module = vitpe.Classifier(create_tiny(), ema_decay=0.9).eval()
    fit_and_save(module)
    replacement = shake(create_tiny())
    module.model.load_state_dict(replacement.state_dict())

    trainer = own_trainer()
    (logged,) = trainer.validate(module, random_loader(), verbose=False)
    images, labels = random_loader().dataset.tensors
    assert logged["val_loss"] == pytest.approx(F.cross_entropy(replacement(images), labels).item())

    trainer.save_checkpoint("saved.ckpt")
    assert_same_table(module.model, replacement)
    assert_same_table(vitpe.load("saved.ckpt"), replacement)
    assert_same_table(vitpe.Classifier.load_from_checkpoint("saved.ckpt").model, replacement)


def test_a_checkpoint_from_within_a_fit_opens_as_its_ema():
    module = vitpe.Classifier(create_tiny(), lr=0.05, ema_decay=0.9)
    checkpointer = ModelCheckpoint("checkpoints")
    fit_and_save(module, callbacks=[checkpointer], enable_checkpointing=True)
    path = checkpointer.best_model_path
    assert_same_table(vitpe.load(path), module.ema.module)
    assert_same_table(vitpe.Classifier.load_from_checkpoint(path).model, module.ema.module)


# The user's own loss, subclass or model


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_custom_loss_is_used_and_has_to_be_passed_again_to_train_on(reduction):
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 9.0]), reduction=reduction)
    module = vitpe.Classifier(shake(create_tiny()), loss=loss, lr=0)
    trainer = fit_and_save(module)
    images, labels = list(random_loader())[-1]
    assert_close(trainer.callback_metrics["train_loss"], loss(module(images), labels).mean())

    without_loss = vitpe.Classifier.load_from_checkpoint("saved.ckpt")
    assert_close(without_loss.eval()(images), module.eval()(images))
    with pytest.raises(ValueError, match="again as loss="):
        own_trainer().fit(without_loss, random_loader())
    assert vitpe.Classifier.load_from_checkpoint("saved.ckpt", loss=loss).loss is loss


class ScaledClassifier(vitpe.Classifier):
    def __init__(self, model, initial_scale=1.0, **kwargs):
        super().__init__(model, **kwargs)
        self.save_hyperparameters()
        self.scale = nn.Parameter(torch.tensor(initial_scale))

    def forward(self, images):
        return super().forward(images) * self.scale


@pytest.mark.filterwarnings("ignore:Attribute 'model'")
def test_a_subclass_trains_its_own_parameters_and_loads_again(caplog):
    module = ScaledClassifier(create_tiny(), initial_scale=2.0, lr=0.1)
    fit_and_save(module)
    assert module.scale != 2

    loaded = ScaledClassifier.load_from_checkpoint("saved.ckpt")
    assert loaded.hparams.initial_scale == 2
    assert loaded.scale == module.scale
    vitpe.load("saved.ckpt")
    assert "dropped scale" in caplog.text


class ModelCreatingClassifier(vitpe.Classifier):
    def __init__(self, num_classes=3, **kwargs):
        super().__init__(create_tiny(num_classes=num_classes), **kwargs)
        self.save_hyperparameters()


def test_a_subclass_that_creates_its_model_loads_again():
    fit_and_save(ModelCreatingClassifier(num_classes=4))
    assert ModelCreatingClassifier.load_from_checkpoint("saved.ckpt").model.num_classes == 4


@pytest.mark.parametrize(
    "create_model",
    [
        pytest.param(lambda: nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3)), id="torch"),
        pytest.param(lambda: tiny_timm(num_classes=3), id="timm"),
    ],
)
def test_a_model_that_is_not_vitpes_trains_and_loads_again(create_model):
    module = vitpe.Classifier(create_model(), lr=0.01)
    images = torch.randn(2, 3, 16, 16)
    initial_logits = module(images)
    fit_and_save(module)
    assert not torch.equal(module(images), initial_logits)

    loaded = vitpe.Classifier.load_from_checkpoint("saved.ckpt", model=create_model())
    assert torch.equal(loaded.eval()(images), module.eval()(images))


@pytest.mark.parametrize(
    ("create_classifier", "message"),
    [
        (lambda: vitpe.Classifier("vit_tiny_patch16_224"), "create_model"),
        (lambda: vitpe.Classifier(create_tiny(), lr=-1), "optim.lr is -1"),
        (lambda: vitpe.Classifier(create_tiny(), name="sgd"), "adamw"),
        (lambda: vitpe.Classifier(create_tiny(num_classes=0)), "no head"),
        (lambda: vitpe.Classifier(create_tiny(), resolution={"size": [8]}), "Did you mean sizes"),
        (lambda: vitpe.Classifier(create_tiny(), resolution={"sizes": [9]}), "multiple of the patch"),
        (lambda: vitpe.Classifier(create_tiny(), resolution={"batch_follows": True}), "loaders"),
        (lambda: vitpe.Classifier(nn.Linear(1, 1), patch_drop=0.5), "vitpe.create_model"),
        (lambda: vitpe.Classifier(nn.Linear(1, 1), name="muon"), "layers"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(create_classifier, message):
    with pytest.raises(ValueError, match=message):
        create_classifier()
