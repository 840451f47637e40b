"""Starting vLLM, in processes of its own."""

import multiprocessing
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from covey import devices
from covey.backends.vllm.staging import staged_model
from covey.backends.vllm.support import ADAPTER_RANKS, adapter_rank
from covey.errors import UserError
from covey.text.models import CausalModel

_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # this process has threads
_UNLESS_SET = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or on a CPU it would want a NUMA node for each of its ranks
}


class Started(NamedTuple):
    engine: Any
    folder: Path  # that it reads new weights from
    processes: set[BaseProcess]


@contextmanager
def started(
    model: CausalModel, vocabulary_size: int, longest: int, tensor_parallel: int, options: Mapping[str, Any]
) -> Iterator[Started]:
    """vLLM's engine, with the model's present weights.

    `options` are its further arguments. It stops if any weight of its own model gets no value.
    """
    os.environ.update(_UNLESS_SET | dict(os.environ) | _ENVIRONMENT)
    import vllm  # it reads those variables

    _check_platform(model)
    with TemporaryDirectory(prefix="covey-vllm-") as folder:
        fixed = _fixed_arguments(model, folder, vocabulary_size, longest, tensor_parallel)
        if taken := sorted(fixed.keys() & options.keys()):
            raise UserError(f"system.engine_options has {', '.join(taken)}, which covey sets itself. Leave that out.")
        others = set(multiprocessing.active_children())
        try:
            with staged_model(model, Path(folder)):
                engine = vllm.LLMEngine.from_engine_args(
                    vllm.EngineArgs(**fixed, **options), enable_multiprocessing=True
                )
        except Exception as error:  # of any kind, from its checks of its arguments or from its processes
            raise UserError(
                f"vLLM did not start: {str(error)[:600]}\nCheck system.engine_options, or set system.engine=covey."
            ) from None
        processes = set(multiprocessing.active_children()) - others
        try:
            yield Started(engine, Path(folder), processes)
        finally:
            engine.engine_core.shutdown()
            for process in processes:  # it kills one that is slow to end, but does not wait for the memory to be free
                process.join()


def _check_platform(model: CausalModel) -> None:
    from vllm.platforms import current_platform

    if current_platform.device_type != model.device.type:
        raise UserError(
            f"The installed vLLM runs on {current_platform.device_type or 'no device of this machine'}, but the model "
            f"is on {model.device.type}. Install vLLM's build for that, or set system.engine=covey."
        )
    if devices.is_accelerator(model.device) and not current_platform.is_sleep_mode_available():
        raise UserError(
            "On this device vLLM cannot sleep, so it would keep the memory that the update needs. "
            "Set system.engine=covey."
        )


def _fixed_arguments(
    model: CausalModel, folder: str, vocabulary_size: int, longest: int, tensor_parallel: int
) -> dict[str, Any]:
    rank = adapter_rank(model)
    return {
        "model": folder,
        "load_format": "safetensors",
        "dtype": model.dtype,
        "max_model_len": longest,
        "tensor_parallel_size": tensor_parallel,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # and not the checkpoint's defaults, such as a repetition penalty
        "logits_processors": ["covey.backends.vllm.drawing:Drawing"],
        "logprobs_mode": "processed_logits",
        "additional_config": {"vocabulary_size": vocabulary_size},
        "async_scheduling": False,  # a draw depends on the number of tokens before it
        "enable_sleep_mode": devices.is_accelerator(model.device),
        "enable_lora": bool(rank),
        "max_lora_rank": min(size for size in ADAPTER_RANKS if size >= rank),
        "disable_log_stats": True,
        "use_tqdm_on_load": False,  # it would draw a bar for every update
    }
