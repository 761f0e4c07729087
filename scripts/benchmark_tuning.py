"""Time every `--tune` mode on a few Flowers-102 images of each class, beside two fine-tunes in stock timm.

    python scripts/benchmark_tuning.py --data flowers --out runs/tuning

--data has class folders under train/ and test/. Each contender is a process of its own, timed from its start to its
score on test/. A result is stored in --out, and its contender is skipped when the command is repeated.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

TIMM_CONTENDERS = ("start_up", "forward_pass", "timm_frozen", "timm_full")
TUNE_MODES = ("probe", "head", "table_norms", "last_blocks", "lora", "all")
# timm gets the batch size and the crops that vitpe defaults to.
BATCH_SIZE = 32
CROP_SCALE = (0.5, 1.0)


def run_timm(contender: str, args: argparse.Namespace) -> dict[str, Any]:
    """Run one of the `TIMM_CONTENDERS` in this process."""
    import benchmark_loops as loops
    import timm
    import torch
    from timm.data import create_dataset, resolve_model_data_config

    from vitpe.cli.allocator import keep_freed_memory
    from vitpe.utils.hardware import choose_hardware

    keep_freed_memory()
    torch.manual_seed(0)
    num_classes = len(list((args.out / "data/train").iterdir()))
    model = timm.create_model(f"local-dir:{args.out / 'source'}", pretrained=True, num_classes=num_classes)
    hardware = choose_hardware().with_auto_precision(model)
    model.to(hardware.device)

    def loader(split: str, batch_size: int, **options: Any) -> Any:
        dataset = create_dataset("", root=str(args.out / "data" / split))
        return loops.create_timm_loader(dataset, batch_size, hardware, **options, **resolve_model_data_config(model))

    @torch.no_grad()
    def features(split: str) -> tuple[Any, Any]:
        model.eval()
        batches = []
        for images, labels in loader(split, args.eval_batch_size):
            with hardware.autocast():
                pooled = model.forward_head(model.forward_features(images.to(hardware.device)), pre_logits=True)
            batches.append((pooled.float(), labels.to(hardware.device)))
        return torch.cat([pooled for pooled, _ in batches]), torch.cat([labels for _, labels in batches])

    if contender == "forward_pass":
        features("train")
        features("test")
    if contender in ("start_up", "forward_pass"):
        return {"hardware": str(hardware)}
    train_loader = loader("train", BATCH_SIZE, is_training=True, scale=CROP_SCALE, color_jitter=None)
    return train_timm(model, train_loader, lambda: features("test"), hardware, contender == "timm_frozen", args)


def train_timm(
    model: Any, loader: Any, test_features: Any, hardware: Any, is_frozen: bool, args: argparse.Namespace
) -> dict[str, Any]:
    """Fine-tune with AdamW and a cosine schedule, and score each epoch. Only one scoring pass counts as its time."""
    import torch
    from timm.scheduler import CosineLRScheduler
    from torchmetrics.functional.classification import multiclass_calibration_error

    # In so short a run, a random head, or one at the backbone's learning rate, would cripple the baseline.
    torch.nn.init.zeros_(model.head.weight)
    backbone = [parameter for name, parameter in model.named_parameters() if not name.startswith("head.")]
    groups = [{"params": list(model.head.parameters()), "lr": args.head_lr}]
    if is_frozen:
        for parameter in backbone:
            parameter.requires_grad_(False)
    else:
        groups.append({"params": backbone, "lr": args.backbone_lr})
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    epochs = args.frozen_epochs if is_frozen else args.epochs
    steps = epochs * len(loader)
    scheduler = CosineLRScheduler(optimizer, steps, warmup_t=steps // 10, t_in_epochs=False)

    history = []
    training_seconds = 0.0
    scoring_seconds = []
    for epoch in range(epochs):
        start_time = time.perf_counter()
        model.train()
        for step, (images, labels) in enumerate(loader, start=epoch * len(loader) + 1):
            scheduler.step_update(step)
            with hardware.autocast():
                loss = torch.nn.functional.cross_entropy(model(images.to(hardware.device)), labels.to(hardware.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        training_seconds += time.perf_counter() - start_time

        start_time = time.perf_counter()
        if epoch == 0 or not is_frozen:
            features, test_labels = test_features()
        probabilities = model.head(features).detach().softmax(1)
        scoring_seconds.append(time.perf_counter() - start_time)
        top1 = 100 * (probabilities.argmax(1) == test_labels).float().mean().item()
        history.append({"top1": top1, "training_seconds": training_seconds})
    return {
        "top1": top1,
        "calibration_error": 100 * multiclass_calibration_error(probabilities, test_labels, model.num_classes).item(),
        "epochs": history,
        "untimed_seconds": sum(scoring_seconds[1:]),
    }


def measure(contender: str, args: argparse.Namespace) -> dict[str, Any]:
    """Return a contender's stored result, after running it in a child process if there is none."""
    path = args.out / f"{contender}.json"
    if path.exists():
        return json.loads(path.read_text())
    run_folder = args.out / contender
    if contender in TIMM_CONTENDERS:
        command = [__file__, *sys.argv[1:], "--child", contender]
    else:
        command = ["-m", "vitpe", "finetune", args.source, "--data.dataset", str(args.out / "data")]
        command += ["--tune", contender, "--sweep.sizes", "[]", "--size", args.size, "--out", str(run_folder)]
        if contender != "probe":
            command += ["--trainer.max_epochs", str(args.epochs), "--augment.flip", "0.5"]

    start_time = time.perf_counter()
    child = subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True)
    assert child.stdout is not None
    output = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start_time
    if status:
        raise SystemExit(f"{contender} failed.")

    if contender in TIMM_CONTENDERS:
        result = json.loads(output)
    else:
        native = json.loads((run_folder / "results.json").read_text())["native"]
        result = {"top1": native["top1"], "calibration_error": native["calibration_error"]}
    result["seconds"] = seconds - result.get("untimed_seconds", 0)
    result["peak_megabytes"] = usage.ru_maxrss / 1024
    path.write_text(json.dumps(result))
    return result


def print_report(results: dict[str, dict[str, Any]]) -> None:
    """Print the table, and how the probe stands against one forward pass and against each peer."""
    print(f"\n{results['start_up']['hardware']}\n")
    print("| Run | Top-1 | Calibration error | Seconds | Peak MB |\n|---|---|---|---|---|")
    for name, result in results.items():
        scores = f"{result['top1']:.1f} | {result['calibration_error']:.1f}" if "top1" in result else " | "
        print(f"| {name} | {scores} | {result['seconds']:.0f} | {result['peak_megabytes']:,.0f} |")

    probe = results["probe"]
    start_up = results["start_up"]["seconds"]
    passes = (probe["seconds"] - start_up) / (results["forward_pass"]["seconds"] - start_up)
    print(f"\nBeyond start-up, the probe takes {passes:.2f} times one forward pass.")
    for name in ("timm_frozen", "timm_full"):
        peer = results[name]
        other_seconds = peer["seconds"] - peer["epochs"][-1]["training_seconds"]
        print(f"{name} takes {peer['seconds'] / probe['seconds']:.1f} times as long as the probe. By epoch:")
        for epoch in peer["epochs"]:
            print(f"  {epoch['top1']:.1f}% after {other_seconds + epoch['training_seconds']:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--source", default="facebook/dinov2-small")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--per_class", type=int, default=10, help="training images of each class")
    parser.add_argument("--size", default="224")
    parser.add_argument("--eval_batch_size", type=int, default=8, help="of timm; a CPU is quickest with a small one")
    parser.add_argument("--frozen_epochs", type=int, default=10, help="of timm's head on a frozen backbone")
    parser.add_argument("--epochs", type=int, default=4, help="of timm's full fine-tune, and of vitpe's modes")
    parser.add_argument("--head_lr", type=float, default=1e-3, help="of both timm runs")
    parser.add_argument("--backbone_lr", type=float, default=3e-7, help="of timm's full fine-tune")
    parser.add_argument("--only", nargs="+", choices=(*TIMM_CONTENDERS, *TUNE_MODES), help="run these, with no table")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(run_timm(args.child, args)))
        return

    if not (args.out / "source").exists():
        export = ["-m", "vitpe", "export", args.source, "--size", args.size, "--out", str(args.out / "source")]
        subprocess.run([sys.executable, *export], check=True)
    if not (args.out / "data").exists():
        from benchmark_finetune import copy_few_shot

        copy_few_shot(args.data, args.out / "data", args.per_class)
        # A child's peak memory counts from its parent's, so this process starts again without torch.
        os.execv(sys.executable, [sys.executable, *sys.argv])
    results = {contender: measure(contender, args) for contender in args.only or (*TIMM_CONTENDERS, *TUNE_MODES)}
    if not args.only:
        print_report(results)


if __name__ == "__main__":
    main()
