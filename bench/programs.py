"""Programs under measurement: starting them on one CPU, and reading what they use."""

import itertools
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WEIR = Path(os.environ.get("WEIR", ROOT / "target/release/weir"))
LOAD = ROOT / "target/release/weir-load"
VALKEY = ROOT / ".tools/bin/valkey-server"
SERVER_CPU, LOAD_CPU = 0, 1
PORTS = itertools.cycle(range(12_000, 20_000))
STORES = ["memory", "redis"]


def free_port() -> int:
    """Below the range that the kernel picks from. There, a probe of a port can connect to itself, and so take it."""
    return next(port for port in PORTS if not listens(port))


def pinned(cpu: int, command: Sequence[object]) -> list[str]:
    return ["taskset", "-c", str(cpu), *map(str, command)]


def output(cpu: int, command: Sequence[object]) -> str:
    return subprocess.run(pinned(cpu, command), check=True, stdout=subprocess.PIPE, text=True).stdout


@contextmanager
def running(cpu: int, command: Sequence[object], port: int) -> Iterator[int]:
    """Yield the process id once PORT takes connections. If the run fails, show what the program last said."""
    with tempfile.TemporaryFile() as log, subprocess.Popen(pinned(cpu, command), stdout=log, stderr=log) as process:
        try:
            while process.poll() is None and not listens(port):
                time.sleep(0.05)
            time.sleep(0.3)
            if process.poll() is not None:
                raise SystemExit(f"this command ended at its start: {' '.join(map(str, command))}")
            yield process.pid
        except BaseException:
            log.seek(0)
            print(f"{command[0]} (exit code {process.poll()}) said:", log.read()[-2000:].decode(errors="replace"))
            raise
        finally:
            process.kill()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def resident_bytes(pid: int, field: str = "VmRSS") -> int:
    fields = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def cpu_seconds(pid: int) -> float:
    return sum(int(stat.read_text().split()[0]) for stat in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def policy(name: str, spec: Mapping[str, object], kind: str = "RateLimitPolicy") -> str:
    """A policy as one YAML document."""
    head = {"apiVersion": "weir.dev/v1alpha1", "kind": kind}
    return f"---\n{json.dumps({**head, 'metadata': {'name': name, 'namespace': 'shop'}, 'spec': spec})}\n"


def weir_serve(policies: Path, port: int, admin: int = 0) -> list[object]:
    return [WEIR, "serve", "--policies", policies, f"--grpc=127.0.0.1:{port}", f"--admin=127.0.0.1:{admin}"]


def valkey(port: int, folder: Path) -> list[object]:
    return [VALKEY, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]


def load(port: int, flags: str) -> dict[str, float]:
    result: dict[str, float] = json.loads(output(LOAD_CPU, [LOAD, f"127.0.0.1:{port}", *flags.split()]))
    return result


@dataclass
class Served:
    policies: Path
    port: int
    admin: int
    pid: int

    def load(self, flags: str) -> dict[str, float]:
        return load(self.port, flags)

    def metric(self, name: str) -> float:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.admin}/metrics") as answer:
            lines = answer.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@contextmanager
def served(policies: str, store: str, cpu: int = SERVER_CPU) -> Iterator[Served]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        file, (port, admin, redis) = folder / "policies.yaml", (free_port() for _ in range(3))
        file.write_text(policies)
        command = [*weir_serve(file, port, admin), "--max-keys=12000000"]
        if store == "redis":
            stack.enter_context(running(LOAD_CPU, valkey(redis, folder), redis))
            command.append(f"--redis=redis://127.0.0.1:{redis}")
        it = Served(file, port, admin, stack.enter_context(running(cpu, command, port)))
        while not it.metric("weir_reloads_total"):
            time.sleep(0.1)
        yield it
