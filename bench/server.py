"""Measure Weir beside Limitador, and print the server's table in docs/performance.md."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from programs import LOAD_CPU, SERVER_CPU, free_port, output, policy, resident_bytes, running, weir_serve

# No call is refused, and no counter expires during a run.
COUNT = 1_000_000_000
LIMITS: dict[str, Callable[[int], object]] = {
    "fixedWindow": lambda count: {"rate": f"{count}/day"},
    "slidingWindow": lambda count: {"rate": f"{count}/day"},
    "tokenBucket": lambda count: {"rate": "1/min", "burst": min(count, 50_000_000)},
    "concurrency": lambda count: {"max": min(count, 100_000), "leaseTimeout": "1h"},
}

# Writes a config with so many rules, and gives the command that serves it on a port.
Server = Callable[[Path, int, int], list[object]]


def weir(limit: str, config: Path, rules: int, port: int, count: int = COUNT) -> list[object]:
    limits = [{limit: LIMITS[limit](count)}]
    each = [{"name": f"r{n}", "descriptor": [{"key": f"k{n}"}], "limits": limits} for n in range(rules)]
    config.write_text(policy("bench", {"domain": "bench", "rules": each}))
    return weir_serve(config, port)


def limitador(program: Path, config: Path, rules: int, port: int, count: int = COUNT) -> list[object]:
    """The command lacks its last words, which name the store."""
    limit = {"namespace": "bench", "max_value": count, "seconds": 86_400, "conditions": []}
    each = [{**limit, "variables": [f"descriptors[{n if rules <= 3 else 0}].k{n}"]} for n in range(rules)]
    config.write_text(json.dumps(each))
    ports = ["--rls-ip=127.0.0.1", f"--rls-port={port}", "--http-ip=127.0.0.1", f"--http-port={free_port()}"]
    return [program, *ports, config]


def limitador_in_memory(program: Path, config: Path, rules: int, port: int) -> list[object]:
    return [*limitador(program, config, rules, port), "memory", "--cache=10000000"]


@dataclass
class Bench:
    rlsload: Path

    @contextmanager
    def serving(self, server: Server, rules: int) -> Iterator[tuple[int, int]]:
        port = free_port()
        with (
            tempfile.TemporaryDirectory() as folder,
            running(SERVER_CPU, server(Path(folder, "rules.yaml"), rules, port), port) as pid,
        ):
            yield pid, port

    def load(self, port: int, settings: str) -> dict[str, float]:
        result: dict[str, float] = json.loads(output(LOAD_CPU, [self.rlsload, f"port={port}", *settings.split()]))
        if result["over"] or result["errors"]:
            raise SystemExit(f"not every call was allowed: {result}")
        return result

    def speed(self, rules: int, settings: str, figure: str, server: Server) -> float:
        with self.serving(server, rules) as (_, port):
            self.load(port, f"secs=2 {settings}")
            return self.load(port, f"secs=4 {settings}")[figure]

    def bytes_per_key(self, keys: int, server: Server) -> float:
        with self.serving(server, 1) as (pid, port):
            self.load(port, "secs=1 keys=1")
            before = resident_bytes(pid)
            calls = self.load(port, f"secs=600 calls={keys} keys={1 << 60}")["ok"]
            return (resident_bytes(pid) - before) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rlsload", type=Path, required=True, help="the load generator")
    parser.add_argument("--limitador", type=Path, required=True, help="a limitador-server binary")
    parser.add_argument("--limit", choices=LIMITS, default="fixedWindow", help="Limitador has only the default")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    bench = Bench(arguments.rlsload)
    servers: list[Server] = [partial(limitador_in_memory, arguments.limitador), partial(weir, arguments.limit)]
    rows: dict[str, Callable[[Server], float]] = {
        "Calls a second, 1 descriptor": partial(bench.speed, 1, "", "rps"),
        "Calls a second, 3 descriptors": partial(bench.speed, 3, "descriptors=3", "rps"),
        "Calls a second, 1,000 rules": partial(bench.speed, 1000, "", "rps"),
        "One call in flight, p50 in µs": partial(bench.speed, 1, "conns=1 inflight=1", "p50_us"),
        "Bytes a key, 100,000 keys": partial(bench.bytes_per_key, 100_000),
        "Bytes a key, 480,000 keys": partial(bench.bytes_per_key, 480_000),
        "Bytes a key, 1,000,000 keys": partial(bench.bytes_per_key, 1_000_000),
    }
    rounds = [[[measure(server) for server in servers] for measure in rows.values()] for _ in range(arguments.rounds)]
    print("| | Limitador | Weir | Ratio |\n|---|--:|--:|--:|")
    for name, pairs in zip(rows, zip(*rounds, strict=True), strict=True):
        theirs, ours = map(statistics.median, zip(*pairs, strict=True))
        print(f"| {name} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
