"""Measure what a closed breaker adds to the server's CPU time for a check. docs/performance.md has the command."""

import statistics

from matrix import TARGET, target
from programs import STORES, Served, cpu_seconds, policy, served

ROUNDS = 15
# No call is reported, so with a lower minimum they would all seem to hang.
POLICIES = target() + policy("a", {**TARGET, "minimumCalls": 1_000_000_000}, "CircuitBreakerPolicy")


def cpu_per_check(it: Served, targets: list[str]) -> float:
    before = cpu_seconds(it.pid)
    result = it.load(" ".join(["--seconds=0.5", *(f"--target=shop/Service/{name}" for name in targets)]))
    if result["refused"]:
        raise RuntimeError(f"not every call was allowed: {result}")
    return (cpu_seconds(it.pid) - before) * 1e6 / result["calls"]


def main() -> None:
    print("| | A limit, µs | With a closed breaker, µs | Ratio |\n|---|--:|--:|--:|")
    for store in STORES:
        with served(POLICIES, store) as it:
            runs = [[cpu_per_check(it, names) for names in (["a"], ["a", "a>callers"])] for _ in range(ROUNDS)]
        plain, guarded = map(statistics.median, zip(*runs, strict=True))
        print(f"| {store} | {plain:.2f} | {guarded:.2f} | {statistics.median(b / a for a, b in runs):.2f} |")


if __name__ == "__main__":
    main()
