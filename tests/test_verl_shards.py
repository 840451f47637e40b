import json
import os
import shutil
import zipfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, StateDictType
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import tiny
from covey.errors import UserError
from covey.export.verl_shards import has_shards, read_shards
from verl_checkpoint import fsdp2_state, make_mesh, write_rank_files, write_verl_checkpoint

RANK_0, RANK_1 = "model_world_size_2_rank_0.pt", "model_world_size_2_rank_1.pt"


def make_model():
    """Tied embeddings, rows that two ranks share unevenly, a row too few for them, and buffers."""
    model = tiny.make_model("qwen2", vocab_size=127, intermediate_size=63)
    model.score = torch.nn.Linear(32, 1)
    model.register_buffer("count", torch.tensor(7))
    model.register_buffer("table", torch.randn(3, 5))
    return model


def fsdp1_state(model, use_mesh, num_replicas=1):
    wrapped = FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        device_mesh=make_mesh(num_replicas) if use_mesh else None,
        sharding_strategy=ShardingStrategy.HYBRID_SHARD if num_replicas > 1 else ShardingStrategy.FULL_SHARD,
    )
    with FullyShardedDataParallel.state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT):
        return wrapped.state_dict()


def by_columns(parameter):
    return Shard(1) if parameter.dim() == 2 and parameter.size(1) % 2 == 0 else Shard(0)


def assert_same(weights, expected):
    assert sorted(weights) == sorted(expected)
    for name, tensor in weights.items():
        assert type(tensor) is torch.Tensor
        torch.testing.assert_close(tensor, expected[name], rtol=0, atol=0, equal_nan=True)


def save_ranks(folder, *states):
    for rank, state in enumerate(states):
        torch.save(state, folder / f"model_world_size_{len(states)}_rank_{rank}.pt")


def edit_pickle(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    (name,) = (name for name in members if name.endswith("data.pkl"))
    assert old in members[name]
    members[name] = members[name].replace(old, new)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def pickled_text(text):
    return b"X" + len(text).to_bytes(4, "little") + text.encode()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("verl")
    model_path = tiny.save_checkpoint(root, tiny.make_model(vocab_size=127))["path"]
    return root / "actor", write_verl_checkpoint(root / "actor", model_path).state_dict()


@pytest.fixture
def actor(written, tmp_path):
    return shutil.copytree(written[0], tmp_path / "actor")


@pytest.fixture
def expected(written):
    return written[1]


LAYOUTS = {
    "fsdp2 on one rank": (1, fsdp2_state),
    "fsdp2": (2, fsdp2_state),
    "fsdp2 on three ranks": (3, fsdp2_state),
    "fsdp2 in bf16": (2, fsdp2_state),
    "fsdp2 hybrid": (4, lambda model: fsdp2_state(model, num_replicas=2)),
    "fsdp2 by columns": (2, lambda model: fsdp2_state(model, shard_placement_fn=by_columns)),
    "fsdp1 on one rank": (1, lambda model: fsdp1_state(model, use_mesh=True)),
    "fsdp1": (2, lambda model: fsdp1_state(model, use_mesh=True)),
    "fsdp1 hybrid": (4, lambda model: fsdp1_state(model, use_mesh=True, num_replicas=2)),
    "fsdp1 without a mesh": (3, lambda model: fsdp1_state(model, use_mesh=False)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_real_shards_give_back_the_weights_exactly(tmp_path, layout):
    model = make_model().to(torch.bfloat16 if "bf16" in layout else torch.float32)
    write_rank_files(tmp_path, *LAYOUTS[layout], model)
    assert has_shards(tmp_path)
    assert_same(read_shards(tmp_path), model.state_dict())
    assert not dist.is_initialized()


def test_a_lora_checkpoint_keeps_pefts_names(tmp_path):
    model_path = tiny.save_checkpoint(tmp_path, tiny.make_model())["path"]
    model = write_verl_checkpoint(tmp_path / "actor", model_path, lora={"r": 4, "lora_alpha": 12})
    weights = read_shards(tmp_path / "actor")
    assert_same(weights, model.state_dict())
    assert weights["base_model.model.model.layers.0.self_attn.q_proj.lora_B.default.weight"].any()
    assert "base_model.model.model.layers.0.self_attn.q_proj.base_layer.weight" in weights


def test_plain_tensors_keep_their_dtypes_and_strides(tmp_path):
    marked = torch.randn(3)
    marked.is_initialized = True
    dtypes = [torch.float64, torch.float16, torch.float8_e4m3fn, torch.bool, torch.uint8, torch.uint16]
    dtypes += [torch.int8, torch.int16, torch.int32, torch.int64]
    state = {
        **{str(dtype): torch.arange(6).to(dtype) for dtype in dtypes},
        "view": torch.randn(6, 5)[2:, 1:].T,
        "empty": torch.zeros(0, 4),
        "nan": torch.tensor(torch.nan),
        "parameter": torch.nn.Parameter(torch.randn(2)),
        "marked": marked,
    }
    save_ranks(tmp_path, state, state)
    assert_same(read_shards(tmp_path), state)


@pytest.mark.parametrize("device", ["cuda", "npu"])
def test_the_device_that_trained_is_not_needed(actor, expected, device):
    for name in (RANK_0, RANK_1):
        edit_pickle(actor / name, pickled_text("cpu"), pickled_text(device))
        if device == "npu":
            edit_pickle(
                actor / name, b"torch._utils\n_rebuild_tensor_v2", b"torch_npu.utils.storage\n_rebuild_npu_tensor"
            )
    assert_same(read_shards(actor), expected)


def test_the_class_paths_of_torch_2_4_are_read(actor, expected):
    for name in (RANK_0, RANK_1):
        edit_pickle(actor / name, b"distributed.tensor\nDTensor", b"distributed._tensor.api\nDTensor")
        edit_pickle(actor / name, b".tensor.placement_types\n", b"._tensor.placement_types\n")
        for spec in (b"\nDTensorSpec", b"\nTensorMeta"):
            edit_pickle(actor / name, b".tensor._dtensor_spec" + spec, b"._tensor.placement_types" + spec)
    assert_same(read_shards(actor), expected)


def test_pieces_are_ordered_by_the_mesh_and_not_by_file_name(actor, expected):
    (actor / RANK_0).rename(actor / "swap")
    (actor / RANK_1).rename(actor / RANK_0)
    (actor / "swap").rename(actor / RANK_1)
    assert_same(read_shards(actor), expected)


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("name", ["mkdir", "exec"])
def test_a_pickle_that_would_run_code_is_refused(tmp_path, name):
    mark = str(tmp_path / "ran")
    calls = {"mkdir": Calls(os.mkdir, mark), "exec": Calls(exec, f"import os; os.mkdir({mark!r})")}
    save_ranks(tmp_path, {"weight": calls[name]})
    with pytest.raises(UserError, match=rf"rank_0\.pt names \w+\.{name},"):
        read_shards(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_getattr_in_a_pickle_reaches_no_real_attribute(tmp_path):
    class Method(Calls):
        def __call__(self): ...  # pickle insists that what it calls be callable

    save_ranks(tmp_path, {"weight": Calls(Method(getattr, torch.Size, "__subclasses__"))})
    with pytest.raises(UserError, match=r"Cannot read .*rank_0\.pt .*unpack"):  # an empty record, not a list of classes
        read_shards(tmp_path)


def test_a_missing_rank_is_named(actor):
    (actor / RANK_1).unlink()
    assert has_shards(actor)
    with pytest.raises(UserError, match=f"{RANK_1} is missing"):
        read_shards(actor)


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_truncated_rank_is_named(actor, kept):
    os.truncate(actor / RANK_1, int(kept * (actor / RANK_1).stat().st_size))
    with pytest.raises(UserError, match=f"Cannot read .*{RANK_1}"):
        read_shards(actor)


def test_one_flipped_bit_in_a_weight_is_caught(actor, expected):
    content = bytearray((actor / RANK_1).read_bytes())
    content[content.index(expected["lm_head.weight"][-1].numpy().tobytes())] ^= 1
    (actor / RANK_1).write_bytes(content)
    with pytest.raises(UserError, match=f"Cannot read .*{RANK_1}.*CRC"):
        read_shards(actor)


def test_one_rank_copied_over_another_is_refused(actor):
    shutil.copy(actor / RANK_0, actor / RANK_1)
    with pytest.raises(UserError, match=r"embed_tokens\.weight .* do not make up its shape \[127, 32\]"):
        read_shards(actor)


def test_mixed_world_sizes_are_refused(actor):
    shutil.copy(actor / RANK_0, actor / "model_world_size_4_rank_0.pt")
    with pytest.raises(UserError, match=r"model_world_size_2_rank_\*.pt and model_world_size_4_rank_\*.pt"):
        read_shards(actor)


def test_the_config_must_agree_with_the_files(actor):
    (actor / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": 8}))
    with pytest.raises(UserError, match=r"fsdp_config\.json is for 8 ranks"):
        read_shards(actor)


@pytest.mark.parametrize("other", [{}, {"weight": torch.ones(3)}, {"weight": torch.ones(2).half()}])
def test_ranks_of_different_models_are_refused(tmp_path, other):
    save_ranks(tmp_path, {"weight": torch.ones(2)}, other)
    with pytest.raises(UserError, match=f"{RANK_1} are not of one model: they disagree on weight"):
        read_shards(tmp_path)


def test_plain_tensors_that_differ_between_ranks_are_refused(tmp_path):
    save_ranks(tmp_path, {"weight": torch.ones(2)}, {"weight": torch.zeros(2)})
    with pytest.raises(UserError, match="different values for the same part of weight"):
        read_shards(tmp_path)


def test_a_split_that_the_mesh_does_not_record_is_refused(tmp_path):
    def experts():
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("experts", "fsdp"))["fsdp"]
        return {"weight": DTensor.from_local(torch.full((2, 2), dist.get_rank()), mesh, [Shard(0)])}

    write_rank_files(tmp_path, 2, experts)
    with pytest.raises(UserError, match="different values for the same part of weight"):
        read_shards(tmp_path)


@pytest.mark.parametrize("first", [Partial(), Shard(1), _StridedShard(0, split_factor=2)], ids=str)
def test_layouts_beyond_fsdps_are_refused(tmp_path, first):
    def state():
        return {"weight": DTensor.from_local(torch.ones(2, 2), init_device_mesh("cpu", (1, 2)), [first, Shard(0)])}

    write_rank_files(tmp_path, 2, state)
    with pytest.raises(UserError, match=rf"weight in .*{RANK_0} is laid out as \({type(first).__name__}, Shard\)"):
        read_shards(tmp_path)


def test_a_megatron_checkpoint_is_told_apart(tmp_path):
    (tmp_path / "dist_ckpt").mkdir()
    assert has_shards(tmp_path)
    with pytest.raises(UserError, match=r"Megatron checkpoint.*--backend megatron"):
        read_shards(tmp_path)


def test_other_folders_have_no_shards(actor):
    for folder in (actor.parent, actor / "huggingface", actor / "absent"):
        assert not has_shards(folder)
        with pytest.raises(UserError, match="holds no model_world_size"):
            read_shards(folder)
