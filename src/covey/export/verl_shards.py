"""Reads the weights out of verl's FSDP checkpoints, in one process and without running anything from them.

Each rank's file is what `torch.save` writes: a zip of one pickle and the raw storages that it refers to. `torch.load`
cannot serve, even with `weights_only`: it would rebuild meshes, process groups and devices that exist only in the
training job, from the fields of whichever torch wrote them. So the pickle is read into inert records, and only the
few fields that every torch from 2.4 on shares are looked at. Reading the zip ourselves also verifies its checksums.
"""

import io
import json
import pickle
import re
import shutil
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self
from zipfile import ZipFile

import torch
from torch import Tensor

from covey.errors import UserError

_RANK_FILE = re.compile(r"model_world_size_([1-9]\d*)_rank_\d+\.pt")
_MEGATRON_MARKS = ("dist_ckpt", "ckpt_contents.json")  # of verl's older layout, and of its newer
_COPY_AGAIN = "Copy the checkpoint again, or use another step's."
_SAVE_WHOLE = "Have verl save whole weights instead, by adding hf_model to checkpoint.save_contents."

# What a pickle may name. These are real objects, but calling them only builds a container.
_VALUES: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
    # A storage's class is named only to give its dtype.
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.ShortStorage": torch.int16,
    "torch.storage.UntypedStorage": torch.uint8,
}
# These it may name too, and it gets a `_Record` in their place.
_RECORDED = {
    "torch": "Tensor device",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_parameter _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_wrapper_subclass",
    "torch.serialization": "_get_layout",
    "torch_npu.npu._format": "Format",
    "torch_npu.utils.storage": "_rebuild_npu_tensor",
    # DTensor, which moved out of `_tensor` in torch 2.5
    "torch.distributed._mesh_layout": "_FlatLayout _MeshLayout",
    "torch.distributed._tensor.api": "DTensor",
    "torch.distributed._tensor.placement_types": "DTensorSpec Replicate Shard TensorMeta",
    "torch.distributed.device_mesh": "DeviceMesh",
    "torch.distributed.tensor": "DTensor",
    "torch.distributed.tensor._api": "DTensor",
    "torch.distributed.tensor._dtensor_spec": "DTensorSpec ShardOrderEntry TensorMeta",
    "torch.distributed.tensor.placement_types": "Partial Replicate Shard _StridedShard",
    # ShardedTensor
    "torch.distributed._shard.metadata": "ShardMetadata",
    "torch.distributed._shard.sharded_tensor.api": "ShardedTensor",
    "torch.distributed._shard.sharded_tensor.metadata": "MEM_FORMAT_ENCODING ShardedTensorMetadata TensorProperties",
    "torch.distributed._shard.sharded_tensor.shard": "Shard",
    "torch.distributed._shard.sharding_spec.api": "EnumerableShardingSpec",
    "torch.distributed._shard.sharding_spec.chunk_sharding_spec": "ChunkShardingSpec",
    "torch.distributed.remote_device": "_remote_device",
}


class _View(NamedTuple):
    """A tensor that is still on disk."""

    storage: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class _Piece(NamedTuple):
    """One rank's part of a tensor of this `shape`, which FSDP cut along `dim`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    dim: int
    position: int  # orders the pieces along `dim`
    view: _View | None  # None where the rank has nothing to add


def has_shards(folder: Path) -> bool:
    """Whether this `actor/` or `critic/` folder is sharded. Megatron's count, so that `read_shards` can explain."""
    return bool(_world_sizes(folder)) or _is_megatron(folder)


def read_shards(folder: Path) -> dict[str, Tensor]:
    """Whole CPU tensors, under the names and dtypes as stored. Needs memory for them and for one piece more."""
    ranks = {path: _read_pieces(path) for path in _rank_files(folder)}
    first, *others = ranks
    for path in others:
        _check_same_model(first, ranks[first], path, ranks[path])

    weights, slots = {}, {}
    for name in ranks[first]:
        weights[name], slots[name] = _allocate([pieces[name] for pieces in ranks.values()], f"{name} in {folder}")

    sources: dict[tuple[str, int], Path] = {}
    for path, pieces in ranks.items():
        with _reading(path), ZipFile(path) as archive:
            for name, piece in pieces.items():
                if piece.view is None:
                    continue
                slot, data = slots[name][piece.position], _read_view(archive, piece.view)
                source = sources.setdefault((name, piece.position), path)
                if source == path:
                    slot.copy_(data)
                elif not torch.equal(_as_bytes(slot), _as_bytes(data)):
                    # Expert parallelism, for one, splits a tensor in a way that the files do not record.
                    raise UserError(
                        f"{source} and {path.name} hold different values for the same part of {name}. {_SAVE_WHOLE}"
                    )
    return weights


def _world_sizes(folder: Path) -> set[int]:
    return {int(match[1]) for path in folder.glob("*.pt") if (match := _RANK_FILE.fullmatch(path.name))}


def _is_megatron(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _MEGATRON_MARKS)


def _rank_files(folder: Path) -> list[Path]:
    sizes = _world_sizes(folder)
    if not sizes and _is_megatron(folder):
        raise UserError(
            f"{folder} is a Megatron checkpoint, and covey reads only FSDP's. "
            "Convert it with `python -m verl.model_merger merge --backend megatron`."
        )
    if not sizes:
        raise UserError(f"{folder} holds no model_world_size_*_rank_*.pt. Give a checkpoint's actor or critic folder.")
    if len(sizes) > 1:
        names = " and ".join(f"model_world_size_{size}_rank_*.pt" for size in sorted(sizes))
        raise UserError(f"{folder} mixes the files of several runs: {names}. Move away all but one run's.")
    (size,) = sizes

    if (config := folder / "fsdp_config.json").exists():
        with _reading(config):
            expected = json.loads(config.read_text())["world_size"]
        if expected != size:
            raise UserError(f"{config} is for {expected} ranks, but the model's files are for {size}. {_COPY_AGAIN}")

    paths = [folder / f"model_world_size_{size}_rank_{rank}.pt" for rank in range(size)]
    if missing := [path for path in paths if not path.exists()]:
        raise UserError(
            f"{missing[0]} is missing ({size - len(missing)} of {size} ranks are there). "
            "Each machine of a run writes its own ranks' files: gather them all in this folder."
        )
    return paths


def _check_same_model(path: Path, pieces: dict[str, _Piece], other_path: Path, others: dict[str, _Piece]) -> None:
    def outline(rank: dict[str, _Piece]) -> set[tuple[str, tuple[int, ...], torch.dtype, int]]:
        return {(name, piece.shape, piece.dtype, piece.dim) for name, piece in rank.items()}

    if differing := outline(pieces) ^ outline(others):
        name = min(name for name, *_ in differing)
        raise UserError(f"{path} and {other_path.name} are not of one model: they disagree on {name}. {_COPY_AGAIN}")


def _allocate(pieces: list[_Piece], label: str) -> tuple[Tensor, dict[int, Tensor]]:
    """An empty whole tensor, and the slot in it for each position. The slots cover it exactly."""
    whole, dim = torch.empty(pieces[0].shape, dtype=pieces[0].dtype, device="cpu"), pieces[0].dim
    shapes = {piece.position: piece.view.shape for piece in pieces if piece.view}
    if whole.dim() == 0 or whole.numel() == 0:  # nothing to cut
        slots = dict.fromkeys(shapes, whole)
    else:
        lengths = {position: shapes[position][dim] for position in sorted(shapes)}
        adds_up = sum(lengths.values()) == whole.size(dim)
        slots = dict(zip(lengths, whole.split(list(lengths.values()), dim), strict=True)) if adds_up else {}
    fits = all(
        piece.position in slots and (piece.view.shape, piece.view.dtype) == (slots[piece.position].shape, whole.dtype)
        for piece in pieces
        if piece.view
    )
    if not fits or sum(slot.numel() for slot in slots.values()) != whole.numel():
        raise UserError(f"The pieces of {label} do not make up its shape {list(whole.shape)}. {_COPY_AGAIN}")
    return whole, slots


def _as_bytes(tensor: Tensor) -> Tensor:
    """For comparisons in which NaN equals itself."""
    return tensor.contiguous().view(-1).view(torch.uint8)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a damaged zip or pickle can raise nearly anything
        raise UserError(f"Cannot read {path} ({error!r}). It may be cut short or damaged. {_COPY_AGAIN}") from error


def _read_member(archive: ZipFile, name: str) -> io.BytesIO:
    root = archive.filelist[0].filename.partition("/")[0]  # the file's name when it was saved
    content = io.BytesIO()
    with archive.open(f"{root}/{name}") as member:
        shutil.copyfileobj(member, content)  # `read` gives bytes, which a tensor could only use by a second copy
    content.seek(0)
    return content


def _read_view(archive: ZipFile, view: _View) -> Tensor:
    storage = torch.frombuffer(_read_member(archive, f"data/{view.storage}").getbuffer(), dtype=view.dtype)
    return storage.as_strided(view.shape, view.stride, view.offset)


def _read_pieces(path: Path) -> dict[str, _Piece]:
    with _reading(path), ZipFile(path) as archive:
        state_dict = _InertUnpickler(_read_member(archive, "data.pkl"), path).load()
        return {name: _parse_piece(record, f"{name} in {path}") for name, record in state_dict.items()}


class _Record:
    """Stands in for a class or function that a pickle names, and only keeps what it is given."""

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> Self:  # not `__init__`, which pickle skips
        record = super().__new__(cls)
        record.args = args
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __getitem__(self, field: str) -> Any:
        return _fields(self.state)[field]

    @property
    def kind(self) -> str:
        return type(self).__name__


def _fields(state: Any) -> dict[str, Any]:
    """A pickled object's fields. A class with `__slots__` pickles a pair: its `__dict__`, if any, and its slots."""
    return state if isinstance(state, dict) else (state[0] or {}) | state[1]


class _InertUnpickler(pickle.Unpickler):
    """A pickle can call only what `find_class` hands it, and this one imports nothing."""

    def __init__(self, content: io.BytesIO, path: Path) -> None:
        super().__init__(content)
        self.path = path

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _VALUES:
            return _VALUES[f"{module}.{name}"]
        if name in _RECORDED.get(module, "").split():
            return type(name, (_Record,), {})
        if (module, name) == ("__builtin__", "getattr"):  # how a nested class is named, and ShardedTensor has one
            return lambda owner, attribute: type(attribute, (_Record,), {})
        raise UserError(
            f"{self.path} names {module}.{name}, which is no part of the checkpoints that covey knows, "
            f"and loading it could run code. {_SAVE_WHOLE}"
        )

    def persistent_load(self, storage: Any) -> tuple[str, torch.dtype]:
        _, dtype, key, _device, _size = storage
        return key, dtype


def _parse_piece(record: _Record, label: str) -> _Piece:
    if record.kind != "_rebuild_from_type_v2" or record.args[1].__name__ == "Tensor":
        view = _parse_view(record)
        return _Piece(view.shape, view.dtype, 0, 0, _unless_empty(view))

    _, subclass, (_, dtype, shape, *_), state = record.args
    if subclass.__name__ == "ShardedTensor":
        local_shards = state[0]
        if not local_shards:
            return _Piece(shape, dtype, 0, 0, None)
        (shard,) = local_shards
        first_row = shard["metadata"]["shard_offsets"][0]
        return _Piece(shape, dtype, 0, first_row, _unless_empty(_parse_view(shard["tensor"])))

    dtensor = _fields(state)
    spec = dtensor["_spec"]
    # The rank's coordinate is all we need of the mesh, whose other fields change from torch to torch.
    axes = list(zip(spec["placements"], spec["mesh"]["_coordinate_on_dim"], strict=True))
    cuts = [(placement, index) for placement, index in axes if placement.kind != "Replicate"]
    if [placement.kind for placement, _ in cuts] not in ([], ["Shard"]):
        layout = ", ".join(placement.kind for placement, _ in axes)
        raise UserError(f"{label} is laid out as ({layout}), and covey joins only FSDP's own shards. {_SAVE_WHOLE}")
    dim, position = (cuts[0][0]["dim"], cuts[0][1]) if cuts else (0, 0)
    # The replicas of hybrid sharding may differ by rounding, so the first is taken and the others are not compared.
    is_replica = any(index > 0 for placement, index in axes if placement.kind == "Replicate")
    local = _parse_view(dtensor["_local_tensor"])
    return _Piece(shape, dtype, dim, position, None if is_replica else _unless_empty(local))


def _parse_view(record: _Record) -> _View:
    if record.kind == "_rebuild_parameter":
        return _parse_view(record.args[0])
    if record.kind == "_rebuild_from_type_v2":  # a plain tensor that carries attributes
        rebuild, _, args, _ = record.args
        return _parse_view(rebuild(*args))
    (storage, dtype), offset, shape, stride, *rest = record.args
    if record.kind == "_rebuild_tensor_v3":  # the newer dtypes have no storage class
        dtype = rest[2]
    return _View(storage, dtype, offset, shape, stride)


def _unless_empty(view: _View) -> _View | None:
    """An empty shard's other dimensions need not match the tensor's."""
    return None if 0 in view.shape else view
