"""Starting the processes of a job on several devices, or joining those that torchrun or SLURM started."""

import os
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from vitpe import console, ranks
from vitpe.errors import UserError, first_line, require_range
from vitpe.hardware import Hardware, require_usable

Devices = int | list[int] | str


def launch(hardware: Hardware, devices: Devices = 1, nodes: int = 1) -> Hardware:
    """This process's hardware. Lightning runs the same command line again for each further device."""
    require_range("The number of nodes", nodes, 1)
    if devices in ("auto", -1):
        devices = torch.cuda.device_count() if hardware.device.type == "cuda" else 1
    per_node = len(devices) if isinstance(devices, list) else int(devices)
    require_range("The number of devices", per_node, 1)
    if "TORCHELASTIC_RUN_ID" in os.environ and (per_node, nodes) == (1, 1):
        devices = per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // per_node
    if per_node * nodes == 1:
        return hardware
    if nodes > 1 and not {"MASTER_ADDR", "SLURM_NTASKS"} & set(os.environ):
        raise UserError(f"A job on {nodes} nodes would wait for the others. Start this command with torchrun or srun.")
    chosen = tuple(devices) if isinstance(devices, list) else per_node
    device = _join(hardware.device.type, chosen, nodes)
    if device.type == "cuda":
        require_usable(device)
    ranks.set_joined(True)
    if ranks.rank():
        console.silence()
    return replace(hardware, device=device, devices=chosen, nodes=nodes)


def cluster() -> Any:
    """Lightning's own search starts MPI where mpi4py is installed, which can abort a process that is in no cluster."""
    from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    in_slurm = SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1
    return SLURMEnvironment(auto_requeue=False) if in_slurm else LightningEnvironment()


@cache
def _join(accelerator: str, devices: int | tuple[int, ...], nodes: int) -> torch.device:
    from lightning.fabric import Fabric
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    wanted = devices if isinstance(devices, int) else list(devices)
    try:
        fabric = Fabric(accelerator=accelerator, strategy="ddp", devices=wanted, num_nodes=nodes, plugins=[cluster()])
        fabric.launch()
    except (MisconfigurationException, ValueError) as error:
        raise UserError(f"Cannot run on {wanted} devices of {nodes} nodes: {first_line(error)}") from error
    return fabric.device
