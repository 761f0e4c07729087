"""The scripts in examples/ run."""

import runpy
import shutil
from pathlib import Path

import vitpe

ROOT = Path(__file__).parents[1]


def test_the_example_scripts_run(stripes, trained, capsys):
    def run(name, *arguments):
        runpy.run_path(str(ROOT / "examples" / name))["main"](*map(str, arguments))
        return capsys.readouterr().out

    assert "images of 'val'" in run("train_from_scratch.py", stripes, 1)
    assert "(3, 8, 8)" in run("finetune_and_shrink.py", stripes, trained, 16, 0.02)
    run("own_loop.py", stripes / "train", 1)
    assert vitpe.load("focal").classes == ("across", "down", "plain")
    assert len(list((ROOT / "examples").glob("*.py"))) == 5


def test_the_lightning_cli_example_trains_and_its_checkpoint_opens_alone(stripes, trained, monkeypatch):
    monkeypatch.setattr("sys.argv", ["lightning_cli.py"])
    main = runpy.run_path(str(ROOT / "examples/lightning_cli.py"))["main"]
    source = shutil.copytree(trained, "source")
    flags = ["--data.dataset", str(stripes), "--model.model.name", source, "--model.model.size", "24"]
    main(["fit", "--config", str(ROOT / "examples/lightning_cli.yaml"), *flags, "--trainer.max_epochs", "1"])
    (checkpoint,) = Path().glob("lightning_logs/*/checkpoints/*.ckpt")
    main(["test", "--config", str(checkpoint.parents[1] / "config.yaml"), "--ckpt_path", str(checkpoint)])

    shutil.rmtree(source)
    module = vitpe.Classifier.load_from_checkpoint(checkpoint)
    assert (module.hparams.layer_decay, module.model.size) == (0.75, (24, 24))
    assert vitpe.load(checkpoint).classes == module.model.classes == ("across", "down", "plain")
