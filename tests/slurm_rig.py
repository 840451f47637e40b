"""A real Slurm of two nodes on this machine, with its own config and key.

It lives in new network and process namespaces. So it has no address but loopback, can reach nothing else, shares no
port with the machine, and ends whole when its first process does.
"""

import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

SCRIPT = Path(__file__).parents[1] / "slurm_script.sh"
PROXY_PORT = 3128
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]

# `linuxproc` signals every process of a job, which is the harder case. Each node has four fake GPUs.
_CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
MinJobAge=3600
GresTypes=gpu
NodeName=DEFAULT CPUs=8 RealMemory=4096 Gres=gpu:4
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6821
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1 GraceTime=300
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
_START = f"""
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with only 127.0.0.1, getaddrinfo takes the machine to have no IPv4
munged --force --socket="$PWD/munge.socket" --key-file="$PWD/munge.key" \
  --pid-file="$PWD/munge.pid" --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld
slurmd -N n1
slurmd -N n2
"$0" -u -m http.server {PROXY_PORT} --bind 127.0.0.1 --directory state/none >/dev/null 2>requests.log &
touch ready
read -r  # until the test's process has gone
"""


def wait_until(condition, seconds=600, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting after {seconds} s.\n{explain()}"
        time.sleep(0.25)
    return found


@dataclass(frozen=True)
class Slurm:
    folder: Path
    first: psutil.Process

    def run(self, *command, cwd=None, **variables):
        """What it prints. Any web request of a job goes to a server that only writes it down."""
        proxy = f"http://127.0.0.1:{PROXY_PORT}"
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SLURM_CONF": str(self.folder / "slurm.conf"),
            "HOME": str(cwd or self.folder),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so that Ray does not look for an outward address
            "http_proxy": proxy,
            "https_proxy": proxy,
            "no_proxy": "127.0.0.1,localhost",
            "OMP_NUM_THREADS": "1",
        }
        inside = ["nsenter", f"--target={self.first.pid}", "--net", "--", *map(str, command)]
        result = subprocess.run(inside, cwd=cwd, env=environment | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, cwd, *command, options=(), **variables):
        options = ["--parsable", "--gpus-per-node=0", "--cpus-per-task=2", "--mem=1G", *options]
        return Job(self, self.run("sbatch", *options, SCRIPT, *command, cwd=cwd, **variables), cwd)

    def requests(self):
        return (self.folder / "requests.log").read_text()


@dataclass(frozen=True)
class Job:
    slurm: Slurm
    id: str
    cwd: Path

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S*)", self.slurm.run("scontrol", "show", "job", self.id))[1]

    def output(self):
        path = self.cwd / f"slurm-{self.id}.out"
        return path.read_text() if path.exists() else ""

    def has_ended(self):
        """A job passes through many other states, such as SIGNALING for a moment when it is pre-empted."""
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY")

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.has_ended(), explain=self.output)
        assert condition(), f"The job is {self['JobState']}.\n{self.output()}"

    def wait_until_requeued(self, count):
        self.wait_for(lambda: (self["Restarts"], self["JobState"]) == (str(count), "PENDING"))

    def hurry(self):
        """Slurm holds a requeued job back for two minutes. One that starts in the same second is refused."""
        self.slurm.run("scontrol", "update", f"JobId={self.id}", "StartTime=now+5")

    def status(self):
        """Its exit status, once it has ended and has left nothing behind."""
        wait_until(self.has_ended, explain=self.output)
        wait_until(lambda: not self.processes(), 60, lambda: [one.cmdline() for one in self.processes()])
        assert not list(self.cwd.glob(f".slurm-{self.id}.*"))
        return int(self["ExitCode"].partition(":")[0])

    def processes(self):
        """Ray's rename themselves, which wipes what /proc shows of their variables, so this goes by their folder."""
        found = self.slurm.first.children(recursive=True)
        return [process for process in found if process.as_dict(["cwd"])["cwd"] == str(self.cwd)]


@contextmanager
def started(folder):
    if not all(map(shutil.which, ["sbatch", "slurmctld", "slurmd", "munged", "ip"])):
        pytest.skip("needs Slurm: apt-get install slurmctld slurmd slurm-client munge iproute2")
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to give Slurm namespaces of its own")
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero,/dev/full,/dev/urandom\n")
    (folder / "munge.key").write_bytes(secrets.token_bytes(64))
    (folder / "munge.key").chmod(0o600)
    environment = {"PATH": os.environ["PATH"], "SLURM_CONF": str(folder / "slurm.conf")}
    command = [*_UNSHARE, "bash", "-c", _START, sys.executable]
    with subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.PIPE) as holder:
        wait_until(lambda: (folder / "ready").exists() or holder.poll() is not None, 60)
        assert holder.poll() is None, f"Slurm did not start. Its logs are in {folder}."
        slurm = Slurm(folder, psutil.Process(holder.pid).children()[0])
        wait_until(lambda: slurm.run("sinfo", "--noheader", "--partition=usual", "--format=%D %t") == "2 idle", 60)
        yield slurm
