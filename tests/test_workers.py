"""The layer between the controller and Ray's actors, on real Ray, with functions that know no models."""

import asyncio
import ipaddress
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

import clusters
import worker_functions as functions
from clusters import ray_cluster  # noqa: F401
from covey import devices
from covey.cluster import faults, placement, wire
from covey.cluster.inspection import Findings
from covey.cluster.surroundings import usable_cores
from covey.cluster.workers import Worker, Workers
from covey.errors import RunError, UserError, WorkerError
from covey.recipe.cluster import ClusterSettings

on_cluster = pytest.mark.usefixtures("ray_cluster")


def start(device="cpu", **settings):
    return Workers.start(ClusterSettings(**settings), device)


def eventually(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_of(workers):
    return [psutil.Process(worker.pid) for pool in workers.pools.values() for worker in pool]


def are_loopback(addresses):
    return all(ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback for address in addresses)


# Messages


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32, torch.bfloat16, torch.complex64])
def test_tensors_of_any_shape_and_stride_arrive_equal_and_writable(dtype):
    table = (torch.arange(400 * 400).view(400, 400) % 251).to(dtype)
    sent = [table, table.T, table[3, 5], table[:0], table[2:4, ::3], table[:1, 7], table[0].expand(3, -1)]
    message = wire.pack(sent)
    for buffer in message.buffers:
        buffer.flags.writeable = False  # as Ray hands them over
    for tensor, copy in zip(sent, wire.unpack(message), strict=True):
        torch.testing.assert_close(copy, tensor, rtol=0, atol=0)
        copy.zero_()
    assert len(message.buffers) == 2
    assert table.any()


def test_a_view_travels_alone_and_a_shared_object_once():
    view, array = torch.zeros(1000, 1000, requires_grad=True)[:2, :3], np.arange(3)
    message = wire.pack([view, array, {"view": view, "array": array}])
    first, second, again = wire.unpack(message)
    assert not message.is_large
    assert again["view"] is first
    assert again["array"] is second


# Placement


@pytest.mark.parametrize(
    ("settings", "capacities", "expected"),
    [
        ({"devices": 4}, [0, 8, 8], {"policy": [1] * 4}),
        ({"devices": 4, "nodes": 2}, [8, 8], {"policy": [0, 0, 1, 1]}),
        ({"devices": 6}, [4, 4, 4], {"policy": [0, 0, 0, 1, 1, 1]}),
        ({"devices": 6}, [2, 4], {"policy": [1, 1, 1, 1, 0, 0]}),
        ({"devices": 2, "pools": {"sampler": 4}}, [4, 2], {"policy": [1, 1], "sampler": [0] * 4}),
        ({"devices": 2, "nodes": 2, "pools": {"critic": 2}}, [2, 2], {"policy": [0, 1], "critic": [0, 1]}),
        ({"devices": 12, "tensor_parallel": 4}, [8, 8], {"policy": [0] * 8 + [1] * 4}),
        ({"devices": 6, "sequence_parallel": 2}, [4, 4], {"policy": [0] * 4 + [1] * 2}),
        ({"devices": 4, "tensor_parallel": 4}, [2, 2], {"policy": [0, 0, 1, 1]}),
        (
            {"devices": 6, "tensor_parallel": 2, "pools": {"sampler": 2}},
            [4, 4, 2],
            {"policy": [0, 0, 0, 1, 1, 1], "sampler": [2, 2]},
        ),
        ({"devices": 4, "nodes": 2}, [8, 1], None),
        ({"devices": 2, "pools": {"judge": 1}}, [2], None),
    ],
)
def test_pools_take_as_few_nodes_as_they_may(settings, capacities, expected):
    assert placement.lay_out(ClusterSettings(**settings), capacities) == expected


@pytest.mark.parametrize(
    ("settings", "device", "resource", "told"),
    [
        ({"devices": 8, "tensor_parallel": 4, "sequence_parallel": 2}, "auto", "GPU", None),
        ({"devices": 8}, "cpu", "CPU", None),
        ({"devices": 8}, "auto", "CPU", "No node of this Ray cluster has a GPU"),
        ({"devices": 8, "tensor_parallel": 8}, "auto", "GPU", "is 8, but the nodes of the policy's pool hold 4, 4 of"),
        ({"devices": 6, "nodes": 2, "sequence_parallel": 2}, "cuda", "GPU", "cluster.sequence_parallel is 2"),
    ],
)
def test_a_placement_that_will_be_slow_is_told(settings, device, resource, told):
    cluster = ClusterSettings(**settings)
    doubts = placement.doubts(cluster, device, resource, placement.lay_out(cluster, [4, 4]))
    assert [told in doubt for doubt in doubts] == ([True] if told else [])


@pytest.mark.parametrize(("visible", "name", "index"), [("5", "5", 0), ("4,5,6", "6", 2), (None, "3", 3)])
def test_a_worker_finds_its_gpu_whether_or_not_ray_hides_the_others(monkeypatch, visible, name, index):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert devices.granted(name) == torch.device("cuda", index)


def test_x1_a_private_ray_refuses_at_once_what_the_allocation_lacks(monkeypatch, caplog):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    too_many = devices.count() + 2
    asked = rf"asks for {too_many} GPUs \(cluster.devices={too_many}\), but found {devices.count()}"
    with pytest.raises(UserError, match=asked), start("cuda", devices=too_many):
        pass
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        asked = r"5 CPU ranks \(cluster.devices=4, cluster.pools.sampler=1\).* 1 core .* can carry 4"
        with pytest.raises(UserError, match=asked), start(devices=4, pools={"sampler": 1}):
            pass
        assert placement.private_resources(ClusterSettings(devices=4), "cpu") == (4, 0)
    finally:
        os.sched_setaffinity(0, allowed)
    assert "4 CPU ranks share 1 core" in caplog.text


@on_cluster
def test_x1_a_node_that_never_joins_is_waited_for_and_then_named(caplog):
    caplog.set_level(logging.INFO, "covey")
    asked = r"2 CPU ranks \(cluster.devices=2, cluster.nodes=2\).*start_seconds \(1\) it found 6 CPUs on 1 node"
    with pytest.raises(UserError, match=asked), start(devices=2, nodes=2, start_seconds=1):
        pass
    assert caplog.text.count("Waiting up to 1 s") == 1


def test_a_cluster_that_is_not_there_is_the_users_to_start(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with pytest.raises(UserError, match=r"no Ray cluster is running.*ray start --head"), start(devices=2, nodes=2):
        pass
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        for given, told in [(address, "Nothing answered"), ("127.0.0.1", "no port"), (f"ray://{address}", "nodes")]:
            monkeypatch.setenv("RAY_ADDRESS", given)
            with pytest.raises(UserError, match=told), start(devices=2, start_seconds=0.1):
                pass


def test_a_missing_ray_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UserError, match=r"pip install '\.\[ray\]'"), start(devices=2):
        pass


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
def test_auto_takes_a_clusters_gpus_and_says_so_if_torch_cannot_see_them():
    with (
        clusters.own_cluster(1, num_gpus=1) as cluster,
        clusters.joining(cluster),
        pytest.raises(UserError, match="sees no GPU"),
        start("auto"),
    ):
        pass


@pytest.mark.gpu
def test_a_worker_on_a_gpu_reduces_on_it_and_listens_on_loopback(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with start("auto") as workers:
        assert workers.call(workers.pools["policy"], functions.reduce_on_device, phase="a sum") == [("cuda", 1)]
        assert are_loopback(clusters.listening_addresses(processes_of(workers)))


class TestWorkersThatLive:
    @pytest.fixture(scope="class")
    @classmethod
    def workers(cls):
        settings = ClusterSettings(devices=2, pools={"sampler": 1})
        with (
            clusters.joining(clusters.shared_cluster()),
            mock.patch.dict(os.environ, HF_MARK="usual", OTHER_MARK="irrelevant", CUDA_VISIBLE_DEVICES="7"),
            Workers.start(settings, "auto", {"OWN_MARK": "asked for"}) as workers,
        ):
            processes = processes_of(workers)
            yield workers
        assert not clusters.survivors(processes)
        with pytest.raises(WorkerError, match="have been ended"):
            workers.call(workers.pools["policy"], functions.whereabouts, phase="a look")

    @pytest.fixture
    def policy(self, workers):
        workers.call(workers.pools["policy"], functions.note, None, phase="forgetting")
        return workers.pools["policy"]

    def test_each_pool_is_a_world_and_the_store_joins_them(self, workers, policy):
        everyone = policy + workers.pools["sampler"]
        expected = [("policy", 0, 2, 3, 2, 3), ("policy", 1, 2, 3, 2, 3), ("sampler", 0, 1, 1, 1, 3)]
        assert workers.call(everyone, functions.whereabouts, phase="a look") == expected
        assert workers.call(everyone, functions.sum_over_pools, 3, phase="a sum") == [3, 3, 3]
        assert are_loopback(clusters.listening_addresses(processes_of(workers)))

    def test_a_worker_has_the_controllers_surroundings(self, workers, policy):
        pid, directory, variables, num_threads = workers.call(policy, functions.surroundings, phase="a look")[1]
        assert (pid, directory, variables["HOME"]) == (policy[1].pid, str(Path.cwd()), str(Path.home()))
        assert (variables["HF_MARK"], variables["OWN_MARK"]) == ("usual", "asked for")
        assert "OTHER_MARK" not in variables
        assert variables.get("CUDA_VISIBLE_DEVICES") != "7"
        fair_share = max(1, min(usable_cores(), clusters.NUM_CPUS) // 3)
        assert num_threads <= int(variables["OMP_NUM_THREADS"]) == int(os.environ.get("OMP_NUM_THREADS", fair_share))

    def test_each_member_has_its_own_copy_of_a_large_tensor(self, workers, policy):
        tensor = torch.arange(2**18).bfloat16()
        for result in workers.call(policy, functions.doubled, tensor, phase="doubling"):
            assert torch.equal(result.div_(2), tensor)

    def test_a_signal_leaves_the_call_running_the_save_lane_free_and_the_order_kept(self, workers, policy, tmp_path):
        gate, main = tmp_path / "gate", threading.main_thread().ident
        threading.Timer(0.5, signal.pthread_kill, (main, signal.SIGUSR1)).start()
        before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(143))
        try:
            with pytest.raises(SystemExit):
                workers.call(policy, functions.note, "first", gate, phase="the update")
        finally:
            signal.signal(signal.SIGUSR1, before)
        with ThreadPoolExecutor() as threads:
            second = threads.submit(workers.call, policy, functions.note, "second", phase="the next")
            workers.call(policy, functions.touch, gate, phase="the save", lane="save")
            assert second.result() == [["first", "second"]] * 2
        names = [workers.call(policy, functions.thread_name, phase="a look", lane=lane) for lane in ("main", "save")]
        assert names == [["covey-main_0"] * 2, ["covey-save_0"] * 2]

    def test_asks_run_together_and_can_be_cancelled(self, workers, policy, tmp_path):
        async def ask():
            crowd = [workers.ask(policy[0], functions.meet, 1200, phase="sampling") for _ in range(1200)]
            assert set(await asyncio.gather(*crowd)) == {"covey-sampling"}
            with pytest.raises(UserError, match=r"^too long$"):
                await workers.ask(policy[0], functions.refuse, UserError("too long"), phase="sampling")
            idling = asyncio.create_task(workers.ask(policy[0], functions.idle, tmp_path, phase="sampling"))
            await asyncio.to_thread(eventually, (tmp_path / "began").exists)
            idling.cancel()
            await asyncio.to_thread(eventually, (tmp_path / "ended").exists)

        asyncio.run(ask())
        assert len(workers.call(policy, functions.whereabouts, phase="a look")) == 2

    def test_what_all_say_alike_is_shown_once_and_during_the_call(self, workers, policy, tmp_path, caplog, capsys):
        caplog.set_level(logging.INFO, "covey")
        with ThreadPoolExecutor() as threads:
            call = threads.submit(workers.call, policy, functions.speak_and_wait, tmp_path / "gate", phase="talk")
            try:
                eventually(lambda: {"rank 0 here", "rank 1 here"} <= set(caplog.messages))
            finally:
                (tmp_path / "gate").touch()
            call.result()
        assert caplog.record_tuples.count(("covey.tested", logging.WARNING, "100% alike")) == 2
        assert capsys.readouterr().err.count("printed alike\n") == 1

    @pytest.mark.parametrize(("kind", "ranks"), [(UserError, [0, 1]), (RunError, [0, 1]), (RunError, [1])])
    def test_a_failure_that_leaves_nobody_stuck_is_raised_as_it_was(self, workers, policy, kind, ranks):
        with pytest.raises(kind, match=r"^The gradient is not finite\.$") as caught:
            workers.call(policy, functions.raise_on, ranks, kind("The gradient is not finite."), phase="the update")
        assert caught.type is kind

    def test_running_out_of_memory_keeps_its_type_and_notes(self, workers, policy):
        error = torch.OutOfMemoryError("Tried to allocate 2 GiB")
        error.add_note("covey:update")
        with pytest.raises(torch.OutOfMemoryError, match=r"policy rank 1 .*Tried to allocate 2 GiB") as caught:
            workers.call(policy, functions.raise_on, [1], error, phase="the update")
        assert caught.value.__notes__ == ["covey:update"]


# Faults


def fail(workers, function, *arguments, kind=WorkerError):
    """The message of a call that ends the workers, which a thread that was waiting for something else gets too."""
    policy, processes = workers.pools["policy"], processes_of(workers)
    with ThreadPoolExecutor() as threads:
        bystander = threads.submit(asyncio.run, workers.ask(policy[0], functions.idle, phase="sampling", watched=False))
        began = time.monotonic()
        with pytest.raises(kind) as caught:
            workers.call(policy, function, *arguments, phase="the policy's update")
        assert time.monotonic() - began < 60
        assert not clusters.survivors(processes, seconds=0)
        assert str(bystander.exception(60)) == str(caught.value)
    with pytest.raises(WorkerError):
        workers.call(policy, functions.whereabouts, phase="the save", lane="save")
    assert "during the policy's update" in str(caught.value)
    assert str(policy[1]) in str(caught.value).partition("\n")[2 if kind is UserError else 0]
    assert str(policy[0]) not in str(caught.value).partition("\n")[0]
    return str(caught.value)


@on_cluster
def test_x2_a_rank_that_raises_is_named_with_its_traceback():
    with start(devices=2) as workers:
        message = fail(workers, functions.raise_on, [1], KeyError("lm_head"), True)
    assert "in raise_on" in message
    assert message.endswith("KeyError: 'lm_head'")


@on_cluster
@pytest.mark.slow
def test_x2_a_users_mistake_on_one_rank_stays_one():
    with start(devices=2) as workers:
        message = fail(workers, functions.raise_on, [1], UserError("No such file."), True, kind=UserError)
    assert message.startswith("No such file.\n")


@on_cluster
@pytest.mark.parametrize(
    ("deed", "told"),
    [
        (functions.be_killed, ["died", "my last words"]),
        pytest.param(functions.crash, ["Segmentation fault", "in crash"], marks=pytest.mark.slow),
    ],
)
def test_x2_a_rank_that_dies_is_named_and_not_the_one_that_lost_it(deed, told):
    with start(devices=2) as workers:
        message = fail(workers, functions.rank_1_does, deed)
    assert all(words in message for words in told)


@on_cluster
@pytest.mark.parametrize(
    "deed",
    [
        functions.be_stopped,
        pytest.param(functions.doze, marks=pytest.mark.slow),
        pytest.param(functions.hold_the_gil, marks=pytest.mark.slow),
    ],
)
def test_x2_a_stall_gives_every_ranks_stack(deed):
    with start(devices=2, stall_seconds=3) as workers:
        message = fail(workers, functions.rank_1_does, deed)
    assert "in all_reduce" in message
    assert f"in {deed.__name__}" in message
    assert len(message.splitlines()) < 20


@on_cluster
@pytest.mark.slow
def test_only_quiet_that_counts_is_a_stall():
    async def idle_then_stall(workers, member):
        counts = threading.Event()
        idling = asyncio.create_task(workers.ask(member, functions.idle, phase="sampling", watched=counts.is_set))
        assert not (await asyncio.wait([idling], timeout=5))[0]
        counts.set()
        await idling

    with start(stall_seconds=3) as workers:
        policy = workers.pools["policy"]
        workers.call(policy, functions.keep_busy, 5, True, phase="the update")
        workers.call(policy, functions.keep_busy, 5, False, phase="loading", patience=60)
        with pytest.raises(WorkerError, match="no progress for 3 s during sampling"):
            asyncio.run(idle_then_stall(workers, policy[0]))


@pytest.mark.parametrize(
    ("places", "finished", "suspects"),
    [
        (["/torch/distributed/c10d.py", "/own.py", "/torch/distributed/c10d.py"], [], [1]),
        (["/torch/distributed/c10d.py", "/threading.py", "/torch/distributed/c10d.py"], [1], [1]),
        (["/optimizer.py", "/optimizer.py", "/own.py"], [], [2]),
        (["/own.py", "/own.py", "/own.py"], [], []),
    ],
)
def test_the_rank_that_the_others_wait_for_is_told_from_the_stacks(places, finished, suspects):
    members = [Worker("policy", rank, "node", 100 + rank) for rank in range(3)]
    dumps = [f'Thread 0x1 (most recent call first):\n  File "{place}", line 1 in work\n' for place in places]
    findings = {member: Findings(False, dump, "") for member, dump in zip(members, dumps, strict=True)}
    unfinished = [member for member in members if member.rank not in finished]
    summary = str(faults.after_stall(members, unfinished, "the update", 20, findings)).partition("\n")[0]
    assert [member.rank for member in members if str(member) in summary] == suspects


def test_a_stall_in_an_import_shows_who_asked_for_it():
    places = ["/library.py", *["<frozen importlib._bootstrap>"] * 12, "/own.py"]
    dump, member = "".join(f'  File "{place}", line 1 in work\n' for place in places), Worker("policy", 0, "node", 100)
    message = str(faults.after_stall([member], [member], "saving", 20, {member: Findings(False, dump, "")}))
    assert message.endswith('File "/library.py", line 1 in work\n    File "/own.py", line 1 in work')


# Whole processes


@contextmanager
def controller(folder, environment):
    folder.mkdir()
    command = [sys.executable, functions.__file__, folder]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def answer(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return json.loads(line)


def test_x4_two_private_rays_share_nothing_tell_nobody_and_leave_nothing(tmp_path):
    home, long = tmp_path / "home", tmp_path / ("long" * 20)
    home.mkdir()
    long.mkdir()
    with ExitStack() as stack:
        # Any report or probe would come here in place of going out.
        trap = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        url = f"http://127.0.0.1:{trap.getsockname()[1]}"
        plain = {name: value for name, value in os.environ.items() if not name.upper().startswith(("RAY_", "NO_PROXY"))}
        plain |= dict.fromkeys(("http_proxy", "https_proxy", "RAY_USAGE_STATS_REPORT_URL"), url)
        plain |= {"HOME": str(home), "TMPDIR": str(long), "OTHER_MARK": "inherited"}
        first, second = (stack.enter_context(controller(tmp_path / name, plain)) for name in ("first", "second"))

        families, addresses, folders = [], [], []
        for run in (first, second):
            _, _, variables, _ = answer(run)
            assert (variables["HOME"], variables["OTHER_MARK"]) == (str(home), "inherited")
            families.append(clusters.family(run.pid))
            addresses.append(clusters.listening_addresses(families[-1]))
            folders.append(Path(psutil.Process(run.pid).children()[0].environ()["HOME"]))
            log = folders[-1] / "session_latest" / "logs" / "dashboard.log"
            eventually(lambda log=log: "Usage reporting is disabled" in log.read_text())  # which follows the probe
        assert all(addresses)
        assert are_loopback(addresses[0] | addresses[1])
        assert folders[0] != folders[1]

        for process in families[0]:  # as a scheduler does
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert first.wait(120) == 128 + signal.SIGTERM
        assert (tmp_path / "first" / "saved").exists()
        assert not first.stderr.read()
        assert not clusters.survivors(families[0], seconds=0)

        print(file=second.stdin, flush=True)
        answer(second)
        os.killpg(second.pid, signal.SIGKILL)
        assert not clusters.survivors(families[1])
        assert not any(folder.exists() for folder in folders)
        assert not (home / ".ray").exists()
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


@on_cluster
@pytest.mark.slow
def test_workers_on_a_joined_cluster_die_with_their_controller(tmp_path):
    with controller(tmp_path / "run", os.environ) as run:
        worker = psutil.Process(answer(run)[0])
        run.kill()
        assert not clusters.survivors([worker], seconds=60)


@pytest.mark.slow
def test_a_programs_own_ray_is_used_and_left_running(ray_cluster):  # noqa: F811
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    ray.init(ray_cluster.address, configure_logging=False)
    try:
        with mock.patch.dict(os.environ, RAY_ADDRESS="ray://never-looked-at"), start(devices=1) as workers:
            processes = processes_of(workers)
        assert not clusters.survivors(processes)
        eventually(lambda: ray.available_resources().get("CPU") == clusters.NUM_CPUS)
        ray.get(ray.util.placement_group([{"CPU": 5}]).ready())
        with pytest.raises(UserError, match="other work leaves 1 free"), start(devices=2, start_seconds=1):
            pass
    finally:
        ray.shutdown()
        signal.signal(signal.SIGTERM, on_terminate)


@pytest.mark.slow
def test_two_nodes_share_the_ranks_and_the_loss_of_one_is_told():
    settings = ClusterSettings(devices=4, nodes=2, pools={"sampler": 1}, start_seconds=120)
    no_lookups = {"RES_OPTIONS": "attempts:0"}  # torch would ask DNS for the name of the store's address
    with (
        clusters.own_cluster(3) as cluster,
        clusters.joining(cluster),
        clusters.further_node(cluster, 2) as node,
        Workers.start(settings, "cpu", no_lookups) as workers,
    ):
        policy, processes = workers.pools["policy"], processes_of(workers)
        nodes = workers.call(policy, functions.node_id, phase="a look")
        assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
        places = workers.call(policy, functions.whereabouts, phase="a look")
        assert [place[1:5] for place in places] == [(rank, 4, 10, 2) for rank in range(4)]
        assert sorted(place[5] for place in places) == [2, 2, 3, 3]
        assert are_loopback(clusters.listening_addresses(clusters.family(cluster.keeper) + clusters.family(node.pid)))

        clusters.kill(clusters.family(node.pid))
        began = time.monotonic()
        with pytest.raises(WorkerError, match=r"policy rank \d .* died"):
            workers.call(policy, functions.whereabouts, phase="the update")
        assert time.monotonic() - began < 60
        assert not clusters.survivors(processes)
