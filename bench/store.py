"""Measure Weir on Valkey beside Limitador and envoyproxy/ratelimit, and print the tables in docs/performance.md."""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from programs import LOAD_CPU, ROOT, SERVER_CPU, free_port, output, running, valkey
from server import COUNT, LIMITS, limitador, weir

VALKEY_CLI = ROOT / ".tools/bin/valkey-cli"
# Each is a pool size and a pipelining window. Every row takes the one that does best in it.
RATELIMIT_TUNINGS = [(10, "0"), (1, "150us"), (32, "150us"), (4, "500us")]


@dataclass
class Setup:
    folder: Path
    rules: int
    count: int
    port: int
    redis: int


# Writes its config, and gives its command.
Server = Callable[[Setup], list[object]]


def weir_on(scheme: str, limit: str, it: Setup) -> list[object]:
    command = weir(limit, it.folder / "rules.yaml", it.rules, it.port, it.count)
    return [*command, f"--redis={scheme}://127.0.0.1:{it.redis}"]


def limitador_on(program: Path, it: Setup) -> list[object]:
    command = limitador(program, it.folder / "rules.yaml", it.rules, it.port, it.count)
    return [*command, "redis", f"redis://127.0.0.1:{it.redis}"]


def ratelimit_on(program: Path, tuning: tuple[int, str], it: Setup) -> list[object]:
    folder = it.folder
    each = [{"key": f"k{n}", "rate_limit": {"unit": "day", "requests_per_unit": it.count}} for n in range(it.rules)]
    (folder / "app/config").mkdir(parents=True)
    (folder / "app/config/rules.yaml").write_text(json.dumps({"domain": "bench", "descriptors": each}))
    settings = {
        **dict.fromkeys(["HOST", "GRPC_HOST", "DEBUG_HOST"], "127.0.0.1"),
        "GRPC_PORT": it.port,
        "PORT": free_port(),
        "DEBUG_PORT": free_port(),
        "USE_STATSD": "false",
        "RUNTIME_ROOT": folder,
        "RUNTIME_SUBDIRECTORY": "app",
        "RUNTIME_WATCH_ROOT": "false",
        "LOG_LEVEL": "error",
        "REDIS_SOCKET_TYPE": "tcp",
        "REDIS_URL": f"127.0.0.1:{it.redis}",
        "REDIS_POOL_SIZE": tuning[0],
        "REDIS_PIPELINE_WINDOW": tuning[1],
    }
    return ["env", *(f"{name}={value}" for name, value in settings.items()), program]


@dataclass
class Rig:
    """Replicas of one server, and their store."""

    rlsload: Path
    ports: list[int]
    pids: list[int]
    redis: int

    def load(self, settings: str) -> dict[str, float]:
        where = [f"port={','.join(map(str, self.ports))}", f"pids={','.join(map(str, self.pids))}"]
        result = json.loads(output(LOAD_CPU, [self.rlsload, *where, *settings.split()]))
        if result["errors"]:
            raise RuntimeError(f"some calls failed: {result}")
        return {**result, "redis_us": sum(result["cpu_us"])}

    def steady(self, settings: str) -> dict[str, float]:
        self.load(f"secs=2 {settings}")
        return self.load(f"secs=4 {settings}")

    def ask(self, *words: str) -> str:
        return output(LOAD_CPU, [VALKEY_CLI, "-p", self.redis, *words])

    def bytes_per_key(self) -> float:
        used = self.ask("INFO", "memory").split("used_memory:")[1].split()[0]
        return int(used) / int(self.ask("DBSIZE"))


@contextmanager
def rig(
    rlsload: Path, server: Server, *, rules: int = 1, count: int = COUNT, replicas: int = 1, shards: int = 1
) -> Iterator[Rig]:
    with ExitStack() as stack:
        folders = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(shards + replicas))
        stores, ports, pids = [free_port() for _ in range(shards)], [free_port() for _ in range(replicas)], []
        for port in stores:
            command = valkey(port, next(folders))
            cluster = ["--cluster-enabled", "yes", "--cluster-port", free_port()] if shards > 1 else []
            pids.append(stack.enter_context(running(LOAD_CPU, [*command, *cluster], port)))
        if shards > 1:
            create = ["--cluster", "create", *(f"127.0.0.1:{port}" for port in stores), "--cluster-yes"]
            subprocess.run([VALKEY_CLI, *create], check=True, stdout=subprocess.DEVNULL)
            for port in stores:
                while "cluster_state:ok" not in output(LOAD_CPU, [VALKEY_CLI, "-p", port, "CLUSTER", "INFO"]):
                    pass
        for port in ports:
            stack.enter_context(running(SERVER_CPU, server(Setup(next(folders), rules, count, port, stores[0])), port))
        yield Rig(rlsload, ports, pids, stores[0])


def compare(rlsload: Path, server: Server) -> list[float]:
    with rig(rlsload, server) as it:
        one, alone = it.steady(""), it.steady("conns=1 inflight=1")
    with rig(rlsload, server, rules=3) as it:
        three = it.steady("descriptors=3")
    with rig(rlsload, server, count=1000, replicas=3) as it:
        admitted = it.load("secs=60 calls=6000 conns=3 inflight=85 keys=1")["ok"]
        flood = it.steady("conns=3 keys=1")
    return [one["rps"], three["rps"], alone["p50_us"], admitted, one["redis_us"], three["redis_us"], flood["redis_us"]]


# With how the best of several tunings is picked.
ROWS = {
    "Calls a second, 1 descriptor": max,
    "Calls a second, 3 descriptors": max,
    "One call in flight, p50 in µs": min,
    "Admitted of 6,000 by three replicas, under a limit of 1,000": min,
    "Redis µs a call, 1 descriptor": min,
    "Redis µs a call, 3 descriptors": min,
    "Redis µs a call, in a flood on a refused key": min,
}


def peers(arguments: argparse.Namespace) -> None:
    servers: list[Server] = [
        partial(limitador_on, arguments.limitador),
        partial(weir_on, "redis", "fixedWindow"),
        *(partial(ratelimit_on, arguments.ratelimit, tuning) for tuning in RATELIMIT_TUNINGS),
    ]
    rounds = [[compare(arguments.rlsload, server) for server in servers] for _ in range(arguments.rounds)]
    medians = [list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
    print("| | envoyproxy/ratelimit | Limitador | Weir | Weir to Limitador |\n|---|--:|--:|--:|--:|")
    for (name, best), (theirs, ours, *tuned) in zip(ROWS.items(), zip(*medians, strict=True), strict=True):
        figures = " | ".join(f"{it:,.0f}" if it > 50 else f"{it:.2f}" for it in [best(tuned), theirs, ours])
        print(f"| {name} | {figures} | {ours / theirs:.2f} | {RATELIMIT_TUNINGS[tuned.index(best(tuned))]}")


def sizing(rlsload: Path) -> None:
    print("| Limit | Shards | Calls a second | Redis µs a call | Bytes a key |\n|---|--:|--:|--:|--:|")
    for limit, shards in [*((limit, 1) for limit in LIMITS), ("fixedWindow", 3)]:
        with rig(rlsload, partial(weir_on, "redis+cluster" if shards > 1 else "redis", limit), shards=shards) as it:
            result = it.steady("")
            print(
                f"| {limit} | {shards} | {result['rps']:,.0f} | {result['redis_us']:.1f} | {it.bytes_per_key():.0f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rlsload", type=Path, required=True, help="the load generator")
    parser.add_argument("--limitador", type=Path, help="a limitador-server binary")
    parser.add_argument("--ratelimit", type=Path, help="envoyproxy/ratelimit's server")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.limitador and arguments.ratelimit:
        peers(arguments)
    sizing(arguments.rlsload)


if __name__ == "__main__":
    main()
