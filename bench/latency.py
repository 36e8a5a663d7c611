"""Open-loop load: latency beside Limitador, pauses, and overload. Prints those tables of docs/performance.md."""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, nullcontext
from pathlib import Path

from matrix import ROOMY, Cell, cells, domain, editing
from programs import LOAD_CPU, SERVER_CPU, STORES, free_port, load, resident_bytes, running, served, valkey
from server import limitador

STEADY = "--rate=50000"


def beside(program: Path, store: str) -> None:
    with ExitStack() as stack:
        folder, port, redis = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port(), free_port()
        words = ["memory", "--cache=10000000"]
        if store == "redis":
            stack.enter_context(running(LOAD_CPU, valkey(redis, folder), redis))
            words = ["redis", f"redis://127.0.0.1:{redis}"]
        stack.enter_context(running(SERVER_CPU, [*limitador(program, folder / "rules.yaml", 1, port), *words], port))
        ports = [port, stack.enter_context(served(domain(ROOMY), store)).port]
        peak, _ = (load(it, "--seconds=2")["per_second"] for it in ports)
        rounds = [[load(it, f"--rate={peak / 2} --seconds=1.5") for it in ports] for _ in range(4)]
    for figure in ["p50", "p99"]:
        theirs, ours = (statistics.median(run[f"{figure}_us"] for run in runs) for runs in zip(*rounds, strict=True))
        print(f"| {store}, {peak / 2:,.0f} a second: {figure} | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:.2f} |")


def pauses() -> None:
    many, every_key = cells()["10,000 rules by path prefix"], "--keys=1000000000"
    rows = {
        "Nothing": Cell(domain(ROOMY)),
        "The table grows from 5 million keys": Cell(domain(ROOMY), every_key, "--calls=5000000 --seconds=60"),
        "A million keys expire at once": Cell(domain({"fixedWindow": {"rate": "9/4s"}}), every_key, "--seconds=4"),
        "10,000 rules are edited each second": Cell(many.policies, many.flags, reloads=True),
    }
    print("| µs, while | p99 | p99.9 | Worst of a median second | Worst |\n|---|--:|--:|--:|--:|")
    for name, cell in rows.items():
        with served(cell.policies, "memory") as it:
            it.load(f"{cell.flags} {cell.fill}")
            with editing(it) if cell.reloads else nullcontext():
                runs = [it.load(f"{cell.flags} {STEADY} --seconds=1") for _ in range(7)]
        figures = [statistics.median(run[figure] for run in runs) for figure in ["p99_us", "p999_us", "max_us"]]
        print(f"| {name} | {' | '.join(f'{it:,.0f}' for it in [*figures, max(run['max_us'] for run in runs)])} |")


def overload() -> None:
    print("| At three times capacity | Answered in time | Peak MiB | p99 µs just after |\n|---|--:|--:|--:|")
    for store, connections in [("memory", 4), ("memory", 200), ("redis", 4)]:
        with served(domain(ROOMY), store) as it:
            capacity = it.load(f"--connections={connections} --seconds=2")["per_second"]
            flood = it.load(f"--connections={connections} --rate={3 * capacity} --deadline=250 --seconds=5")
            after = it.load(f"{STEADY} --deadline=250 --seconds=1")
            peak, share = resident_bytes(it.pid, "VmHWM") >> 20, flood["per_second"] / capacity
            print(f"| {store}, {connections} connections | {share:.0%} of capacity | {peak} | {after['p99_us']:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limitador", type=Path, help="a limitador-server binary")
    parser.add_argument("tables", nargs="*", help="pauses, overload or both")
    arguments = parser.parse_args()
    if arguments.limitador:
        print("| µs, at half of Limitador's peak | Limitador | Weir | Ratio |\n|---|--:|--:|--:|")
        for store in STORES:
            beside(arguments.limitador, store)
    for name in arguments.tables:
        {"pauses": pauses, "overload": overload}[name]()


if __name__ == "__main__":
    main()
