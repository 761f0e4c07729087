"""vitpe.Classifier in a Trainer, with loaders, callbacks and loggers that are not vitpe's."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import multiclass_accuracy

import vitpe
from tests.support.builders import create_tiny, own_trainer, read_csv, shake, tiny_timm
from tests.support.stored import STORED


def loader(count=40, classes=3, side=16, batch_size=16):
    images = torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(images, torch.arange(count) % classes), batch_size)


def fitted(module, **settings):
    trainer = own_trainer(**settings)
    trainer.fit(module, loader(), loader(20))
    trainer.save_checkpoint("saved.ckpt")
    return trainer


@pytest.mark.parametrize(("stage", "name"), [("validate", "val"), ("test", "test")])
def test_what_it_logs_is_over_images_and_in_percent(stage, name):
    model, batches = shake(create_tiny(num_classes=12), 0.5), loader(50, 12)
    logged = getattr(own_trainer(), stage)(vitpe.Classifier(model), batches, verbose=False)[0]
    images, labels = batches.dataset.tensors
    logits = model.eval()(images)
    expected = {f"{name}_top{k}": 100 * multiclass_accuracy(logits, labels, 12, "micro", k).item() for k in (1, 5)}
    expected[f"{name}_balanced_top1"] = 100 * balanced_accuracy_score(labels, logits.argmax(1))
    assert logged == pytest.approx(expected | {f"{name}_loss": F.cross_entropy(logits, labels).item()})
    assert 0 < logged[f"{name}_top1"] < logged[f"{name}_top5"] < 100


def test_a_step_is_that_of_a_plain_adamw_loop():
    model = shake(create_tiny())
    plain = copy.deepcopy(model).train()
    keys = {"lr": 0.01, "weight_decay": 0, "warmup": 0, "schedule": "constant", "label_smoothing": 0.2}
    fitted(vitpe.Classifier(model, **keys))
    optimiser = torch.optim.AdamW(plain.parameters(), 0.01, (0.9, 0.99), weight_decay=0)
    for images, labels in loader():
        optimiser.zero_grad()
        F.cross_entropy(plain(images), labels, label_smoothing=0.2).backward()
        optimiser.step()
    assert_close(model.eval()(images), plain.eval()(images), atol=1e-3, rtol=0)


def test_lightnings_own_callbacks_and_logger_see_it(cli, stripes):
    best, stop = ModelCheckpoint("kept", monitor="val_top1", mode="max"), EarlyStopping("val_loss", patience=1)
    module, logger = vitpe.Classifier(create_tiny(), lr=0), CSVLogger("logs", "", "")
    settings = {"max_epochs": 9, "log_every_n_steps": 1, "enable_checkpointing": True, "enable_progress_bar": True}
    assert fitted(module, callbacks=[best, stop], logger=logger, **settings).current_epoch == 2
    assert {"train_loss", "val_loss", "val_top1", "val_top5"} <= set(read_csv("logs/metrics.csv")[0])
    assert module.hparams.lr == 0 and "weight_decay: 0.05" in Path("logs/hparams.yaml").read_text()
    images = torch.randn(2, 3, 24, 16)
    assert_close(vitpe.load(best.best_model_path)(images), module.eval()(images))
    scoring = ("eval", best.best_model_path, "--data.dataset", stripes, "--sizes", 16)
    for command in (scoring, ("export", best.best_model_path, "--out", "exported")):
        assert "--data.mean and --data.std" in cli.refusal(*command)
    assert "Top-1" in cli(*scoring, "--data.mean", "[0,0,0]", "--data.std", "[1,1,1]").out


@pytest.mark.parametrize(
    "keys", [{}, {"ema_decay": 0.9, "name": "muon", "patch_drop": 0.3, "resolution": {"sizes": [8, 16]}}]
)
def test_a_checkpoint_needs_nothing_else(keys):
    module = vitpe.Classifier(create_tiny(position="learned_2d", relative="rope"), lr=0.01, **keys)
    fitted(module)
    again, images = vitpe.Classifier.load_from_checkpoint("saved.ckpt").eval(), torch.randn(2, 3, 16, 16)
    assert again.hparams == module.hparams
    for other in (again, again.model, module.model, vitpe.load("saved.ckpt")):
        assert torch.equal(other.eval()(images), module.eval()(images))
    assert vitpe.Classifier.load_from_checkpoint("saved.ckpt", lr=0.5).hparams.lr == 0.5


def test_the_checkpoint_of_a_run_opens_as_a_module_in_any_format(trained):
    for path in (trained / "best.ckpt", STORED / "stopped/last.ckpt"):
        module = vitpe.Classifier.load_from_checkpoint(path).eval()
        images = torch.randn(1, 3, *module.model.size)
        assert torch.equal(module(images), vitpe.load(path)(images))


def test_the_average_is_validated_and_is_what_a_fit_ends_with():
    module, raw = vitpe.Classifier(create_tiny(), lr=0.05, ema_decay=0.9), []
    keep = LambdaCallback(on_train_epoch_end=lambda *_: raw.append(module.model.position.weight.clone()))
    trainer = fitted(module, callbacks=[keep])
    images, labels = loader(20).dataset.tensors
    assert not torch.equal(raw[0], module.model.position.weight)
    assert_close(trainer.callback_metrics["val_loss"].float(), F.cross_entropy(module.model.eval()(images), labels))


def test_outside_a_fit_the_average_leaves_the_users_weights_alone():
    module, other = vitpe.Classifier(create_tiny(), ema_decay=0.9).eval(), shake(create_tiny())
    fitted(module)
    module.model.load_state_dict(other.state_dict())
    trainer, (images, labels) = own_trainer(), loader().dataset.tensors
    assert trainer.validate(module, loader(), verbose=False)[0]["val_loss"] == pytest.approx(
        F.cross_entropy(other(images), labels).item()
    )
    trainer.save_checkpoint("saved.ckpt")
    for model in (module.model, vitpe.load("saved.ckpt"), vitpe.Classifier.load_from_checkpoint("saved.ckpt").model):
        assert torch.equal(model.position.weight, other.position.weight)


def test_a_checkpoint_from_within_a_fit_opens_as_its_average():
    best, module = ModelCheckpoint("kept"), vitpe.Classifier(create_tiny(), lr=0.05, ema_decay=0.9)
    fitted(module, callbacks=[best], enable_checkpointing=True)
    for model in (vitpe.load(best.best_model_path), vitpe.Classifier.load_from_checkpoint(best.best_model_path).model):
        assert torch.equal(model.position.weight, module.ema.module.position.weight)


def test_weights_that_a_callback_unfreezes_train_and_a_dry_run_changes_no_default():
    model = create_tiny()
    table = model.position.requires_grad_(False).weight.clone()
    thaw = LambdaCallback(
        on_train_epoch_start=lambda trainer, _: model.position.requires_grad_(trainer.current_epoch > 0)
    )
    fitted(vitpe.Classifier(model), callbacks=[thaw])
    assert torch.equal(model.position.weight, table) and vitpe.Classifier(model).hparams.lr == 1e-3
    fitted(vitpe.Classifier(model), callbacks=[thaw], max_epochs=2)
    assert not torch.equal(model.position.weight, table)


@pytest.mark.parametrize(
    ("logits", "labels", "loss"),
    [
        ([[1.0], [-1], [2], [3]], [[1.0], [0], [0], [1]], nn.BCEWithLogitsLoss()),
        ([[0.0, 1], [1, 0], [0, 2], [0, 3]], [[1], [0], [0], [1]], None),
        ([[0.0, 1], [1, 0], [0, 2], [0, 3], [0, 1]], [1, 0, 0, 1, -100], None),
    ],
)
def test_accuracy_is_right_for_one_output_a_column_of_labels_and_ignored_ones(logits, labels, loss):
    batches = DataLoader([(torch.tensor(logits), torch.tensor(labels))], None)
    assert (
        own_trainer().validate(vitpe.Classifier(nn.Identity(), loss=loss), batches, verbose=False)[0]["val_top1"] == 75
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_of_ones_own_trains_validates_and_is_asked_for_again(reduction):
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 9.0]), reduction=reduction)
    module = vitpe.Classifier(shake(create_tiny()), loss=loss, lr=0)
    logged = fitted(module).callback_metrics
    *_, (images, labels) = loader()
    assert_close(logged["train_loss"], loss(module(images), labels).mean())
    without_loss = vitpe.Classifier.load_from_checkpoint("saved.ckpt")
    assert_close(without_loss.eval()(images), module.eval()(images))
    with pytest.raises(ValueError, match="again as loss="):
        own_trainer().fit(without_loss, loader())
    assert vitpe.Classifier.load_from_checkpoint("saved.ckpt", loss=loss).loss is loss


class Scaled(vitpe.Classifier):
    def __init__(self, model, start=1.0, **keys):
        super().__init__(model, **keys)
        self.save_hyperparameters()
        self.scale = nn.Parameter(torch.tensor(start))

    def forward(self, images):
        return super().forward(images) * self.scale


class SelfMade(vitpe.Classifier):
    def __init__(self, classes=3, **keys):
        super().__init__(create_tiny(num_classes=classes), **keys)
        self.save_hyperparameters()


@pytest.mark.filterwarnings("ignore:Attribute 'model'")
def test_a_subclass_trains_its_own_parameters_and_loads_again(capsys):
    module = Scaled(create_tiny(), start=2.0, lr=0.1)
    fitted(module)
    again = Scaled.load_from_checkpoint("saved.ckpt")
    assert again.hparams.start == 2 != again.scale == module.scale
    vitpe.load("saved.ckpt")
    assert "dropped scale" in capsys.readouterr().err
    fitted(SelfMade(classes=4))
    assert SelfMade.load_from_checkpoint("saved.ckpt").model.num_classes == 4


@pytest.mark.parametrize(
    "make", [lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), lambda: tiny_timm(num_classes=3)]
)
def test_any_model_will_do(make):
    module, images = vitpe.Classifier(make(), lr=0.01), torch.randn(2, 3, 16, 16)
    before = module(images)
    fitted(module)
    again = vitpe.Classifier.load_from_checkpoint("saved.ckpt", model=make())
    assert torch.equal(again.eval()(images), module.eval()(images)) and not torch.equal(before, module(images))


def test_a_compiled_model_keeps_its_keys():
    model = create_tiny()
    fitted(vitpe.Classifier(torch.compile(model, backend="eager")))
    assert torch.equal(vitpe.load("saved.ckpt").position.weight, model.position.weight)
    module = vitpe.Classifier(model)
    module.model = torch.compile(model, backend="eager")
    fitted(module)
    assert torch.equal(vitpe.Classifier.load_from_checkpoint("saved.ckpt").model.position.weight, model.position.weight)


def tokens_seen(**keys):
    module, counts = vitpe.Classifier(create_tiny(), **keys), []
    module.model.backbone.blocks[1].register_forward_hook(lambda _, given, out: counts.append(out.shape[1] - 1))
    own_trainer(max_epochs=4).fit(module, loader())
    return counts


def test_growth_mixed_sizes_and_patch_dropout_work_on_batches_of_one_size():
    growing = tokens_seen(resolution={"grow_from": 0.5})
    assert growing == sorted(growing) and set(growing) == {4, 9, 16}
    mixed = tokens_seen(resolution={"sizes": [8, "8x24"]})
    assert mixed != sorted(mixed) and set(mixed) == {4, 12}
    assert set(tokens_seen(patch_drop=0.25)) == {12}
    assert set(tokens_seen(resolution={"sizes": [8, 32], "max_patches": 10})) == {4, 10}


def test_further_loaders_are_named_by_their_size_or_number():
    logged = own_trainer().validate(
        vitpe.Classifier(create_tiny()), [loader(), loader(side=8), loader(9)], verbose=False
    )
    assert {name for own in logged for name in own if "val_top1" in name} == {
        "val_top1",
        "val_top1_8",
        "val_top1/dataloader_idx_2",
    }


def test_it_predicts_with_or_without_labels():
    module, images = vitpe.Classifier(shake(create_tiny())), loader().dataset.tensors[0]
    for batches in (loader(), DataLoader(images, 7)):
        assert_close(torch.cat(own_trainer().predict(module, batches)), module.eval()(images))


def test_the_rate_follows_the_trainers_length_or_is_said_to_be_constant():
    def rates(batches, **settings):
        seen = []
        keep = LambdaCallback(on_before_optimizer_step=lambda _, __, own: seen.append(own.param_groups[0]["lr"]))
        own_trainer(callbacks=[keep], **settings).fit(
            vitpe.Classifier(create_tiny(), lr=1e-3, warmup=0, schedule="linear"), batches
        )
        return seen

    assert rates(loader(), max_epochs=2, accumulate_grad_batches=2) == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    with pytest.warns(UserWarning, match="no known length"):
        assert rates(itertools.islice(loader(), 2)) == [1e-3, 1e-3]


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradients_are_clipped_as_the_trainer_says(algorithm):
    settings = {"gradient_clip_val": 1e-3, "gradient_clip_algorithm": algorithm, "precision": "bf16-mixed"}
    state = fitted(vitpe.Classifier(create_tiny()), max_steps=1, **settings).optimizers[0].state
    gradient = torch.cat([own["exp_avg"].flatten() for own in state.values()]) / 0.1
    assert gradient.norm(2 if algorithm == "norm" else torch.inf).item() == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: vitpe.Classifier("vit_tiny_patch16_224"), "create_model"),
        (lambda: vitpe.Classifier(create_tiny(), lr=-1), "optim.lr is -1"),
        (lambda: vitpe.Classifier(create_tiny(), name="sgd"), "adamw"),
        (lambda: vitpe.Classifier(create_tiny(num_classes=0)), "no head"),
        (lambda: vitpe.Classifier(create_tiny(), resolution={"size": [8]}), "Did you mean sizes"),
        (lambda: vitpe.Classifier(create_tiny(), resolution={"sizes": [9]}), "multiple of the patch"),
        (lambda: vitpe.Classifier(create_tiny(), resolution={"batch_follows": True}), "loaders"),
        (lambda: vitpe.Classifier(nn.Linear(1, 1), patch_drop=0.5), "vitpe.create_model"),
        (lambda: vitpe.Classifier(nn.Linear(1, 1), name="muon"), "levels"),
    ],
)
def test_a_mistake_is_named_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_loss_on_soft_labels_is_torchs(smoothing):
    logits, labels = torch.randn(5, 3), torch.rand(5, 3)
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    module = vitpe.Classifier(create_tiny(), label_smoothing=smoothing)
    torch.testing.assert_close(module.compute_loss(logits, labels), expected)
