"""Checkpoints laid out as verl's are, written by real FSDP over CPU ranks."""

import json
import os
import sys
import warnings

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tiny


def write_verl_checkpoint(folder, model_path, world_size=2, lora=None):
    """Writes an `actor/` folder at `folder`, and returns the whole model that it holds.

    `lora` is for example `{"r": 4, "lora_alpha": 12}`, and makes that model PEFT's.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path)
    for part in (model.config, model.generation_config, tiny.make_tokenizer()):
        part.save_pretrained(folder / "huggingface")
    if lora:
        model = with_adapter(model, lora)
        described = {"r": lora["r"], "lora_alpha": lora["lora_alpha"], "task_type": "CAUSAL_LM"}
        (folder / "lora_train_meta.json").write_text(json.dumps(described))
    write_rank_files(folder, world_size, fsdp2_state, model)
    (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": world_size}))
    return model


def with_adapter(model, lora):
    import peft

    torch.manual_seed(0)
    # With False, B starts random too, so that leaving the adapter out changes the model.
    options = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False, **lora}
    return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()


def fsdp2_state(model, num_replicas=1, **options):
    mesh = make_mesh(num_replicas)
    for module in list(model.modules()):
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options).state_dict()


def make_mesh(num_replicas=1):
    size = dist.get_world_size()
    if num_replicas == 1:
        return init_device_mesh("cpu", (size,), mesh_dim_names=("fsdp",))
    return init_device_mesh("cpu", (num_replicas, size // num_replicas), mesh_dim_names=("ddp", "fsdp"))


def write_rank_files(folder, world_size, make_state, *args):
    """Saves what `make_state(*args)` gives on each rank of a new process group."""
    folder.mkdir(parents=True, exist_ok=True)
    # Forked, since a spawned rank would spend seconds importing torch and Transformers.
    torch.multiprocessing.start_processes(
        run_rank, (folder, world_size, make_state, args), nprocs=world_size, start_method="fork"
    )
    (folder / "rendezvous").unlink(missing_ok=True)


def run_rank(rank, folder, world_size, make_state, args):
    torch.set_num_threads(1)  # the parent's thread pool does not survive a fork
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.FileStore(str(folder / "rendezvous"), world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    torch.save(make_state(*args), folder / f"model_world_size_{world_size}_rank_{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
