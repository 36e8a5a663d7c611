"""Time every limit and feature through gRPC, on both stores, and print the matrix in docs/performance.md."""

import argparse
import itertools
import os
import statistics
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from programs import STORES, Served, policy, served

MANY = 10_000
ROOMY = {"fixedWindow": {"rate": "4000000000/day"}}
TARGET = {"targetRefs": [{"kind": "Service", "name": "a"}]}
CHECK = "--target=shop/Service/a --target=shop/Service/a>callers --entry=method=GET"
ORDERS = f"{CHECK} --entry=path=/orders/1"
KEYED = {"name": "a", "key": [{"header": "key"}], "limits": [ROOMY]}


@dataclass
class Cell:
    policies: str
    flags: str = ""
    # Flags for a run that comes first, and is not timed.
    fill: str = "--seconds=0.7"
    reloads: bool = False


def domain(*limits: Mapping[str, object]) -> str:
    return policy("a", {"domain": "bench", "rules": [{"name": "a", "descriptor": [{"key": "k0"}], "limits": limits}]})


def descriptors(value: str) -> Cell:
    each = [[{"key": "plan", "value": value.format(n)}, {"key": "k0"}] for n in range(MANY)]
    rules = [{"name": f"r{n}", "descriptor": entries, "limits": [ROOMY]} for n, entries in enumerate(each)]
    flags = f"--rules={MANY} --keys=10 --entry=plan={value.replace('*', 'x')}"
    return Cell(policy("a", {"domain": "bench", "rules": rules}), flags)


def target(**fields: object) -> str:
    return policy("a", {**TARGET, "rules": [{**KEYED, **fields}]})


def matching(match: str, entry: str) -> Cell:
    """In MATCH, which is JSON, and in ENTRY, {} is the rule's number."""
    rules = [{**KEYED, "name": f"r{n}", "match": [f"@{n}@"]} for n in range(MANY)]
    pieces = policy("a", {**TARGET, "rules": rules}).split('"@')
    text = pieces[0] + "".join(match.replace("{}", str(n)) + it.split('@"')[1] for n, it in enumerate(pieces[1:]))
    return Cell(text, f"{CHECK} --rules={MANY} --keys=10 --entry={entry}")


def degrade(level: int, fallback: Mapping[str, object], **fields: object) -> str:
    rules = [{"name": "b", "when": {"levelAtLeast": 1, "events": ["UpstreamError"]}, "fallback": [fallback]}]
    return target() + policy("b", {**TARGET, "level": level, "rules": rules, **fields}, "DegradePolicy")


def cells() -> dict[str, Cell]:
    plain, respond = domain(ROOMY), {"respond": {"status": 200, "body": "{}"}}
    by_prefix = matching('{"path": {"prefix": "/api/r{}"}}', "path=/api/r{}/items/7")
    bucket = {"tokenBucket": {"rate": "1/min", "burst": 50_000_000}}
    sliding = {"slidingWindow": {"rate": "4000000000/day"}}
    # The breaker hears of no answers here, and must not take that for a hang.
    breaker = policy("b", {**TARGET, "state": "ForcedClosed"}, "CircuitBreakerPolicy")
    return {
        "Fixed window: the headline": Cell(plain),
        "Token bucket": Cell(domain(bucket)),
        "Sliding window": Cell(domain(sliding)),
        "Leaky bucket": Cell(domain({"leakyBucket": {"rate": "1000000/s"}})),
        "Concurrency, without reports": Cell(domain({"concurrency": {"max": 1000, "leaseTimeout": "1s"}})),
        "Three limits in a rule": Cell(domain(ROOMY, bucket, sliding)),
        "One hot key": Cell(plain, "--keys=1"),
        "Skewed keys": Cell(plain, "--pick=skewed --keys=1000000"),
        "10 million keys": Cell(plain, "--keys=10000000", "--pick=in-turn --calls=10000000 --seconds=300"),
        "Mostly refused, 1,000 keys": Cell(domain({"tokenBucket": {"rate": "10/s"}}), "--keys=1000"),
        "All refused, 100,000 keys": Cell(domain({"fixedWindow": {"rate": "1/day"}}), fill="--seconds=3"),
        "1 connection, 1 in flight": Cell(plain, "--connections=1 --in-flight=1"),
        "1 connection, 4,000 in flight": Cell(plain, "--connections=1 --in-flight=4000"),
        "2,000 connections, 1 in flight on each": Cell(plain, "--connections=2000 --in-flight=1"),
        "2,000 connections, 4 in flight on each": Cell(plain, "--connections=2000 --in-flight=4"),
        "10,000 descriptors by value": descriptors("p{}"),
        "10,000 descriptors by `prefix*`": descriptors("p{}-*"),
        "10,000 descriptors by `*suffix`": descriptors("*-p{}"),
        "A target, 1 rule": Cell(target(), ORDERS),
        "10,000 rules by path prefix": by_prefix,
        "The same, edited each second": Cell(by_prefix.policies, by_prefix.flags, reloads=True),
        "10,000 by regex, `/api/rN/[0-9]+`": matching('{"path": {"regex": "/api/r{}/[0-9]+"}}', "path=/api/r{}/7"),
        "10,000 by regex, `/v[0-9]+/rN/.*`": matching('{"path": {"regex": "/v[0-9]+/r{}/.*"}}', "path=/v1/r{}/7"),
        "10,000 by header prefix": matching('{"headers": [{"name": "app", "prefix": "a{}/"}]}', "h:app=a{}/1.0"),
        "10,000 by CIDR": matching('{"clientCIDRs": ["2001:db8:{}::/48"]}', "remote_address=2001:db8:{}::7"),
        "A rule in shadow": Cell(target(mode="Shadow"), ORDERS),
        "`llmTokens`, without reports": Cell(target(cost={"llmTokens": "Total"}), ORDERS),
        "A limit and a closed breaker": Cell(target() + breaker, ORDERS),
        "A limit and an idle fallback": Cell(degrade(0, respond), ORDERS),
        "A limit and an idle `stale`": Cell(degrade(0, {"stale": {}}), f"{ORDERS} --entry=caller={{}} --rules=1000"),
        "A fallback that is served": Cell(degrade(1, respond), ORDERS),
    }


@contextmanager
def editing(it: Served) -> Iterator[None]:
    """Change one number in the policies each second, and see that the server has loaded some of those edits."""
    done, text, before = threading.Event(), it.policies.read_text(), it.metric("weir_reloads_total")

    def edit() -> None:
        os.nice(19)
        for number in itertools.takewhile(lambda _: not done.wait(1), itertools.count(1)):
            it.policies.write_text(text.replace("4000000000", str(4_000_000_000 + number), 1))

    thread = threading.Thread(target=edit)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if it.metric("weir_reloads_total") == before:
        raise SystemExit("no edit was loaded")


def rate(it: Served, cell: Cell) -> str:
    it.load(f"{cell.flags} {cell.fill}")
    with editing(it) if cell.reloads else nullcontext():
        runs = [it.load(f"{cell.flags} --seconds={3 if cell.reloads else 0.7}") for _ in range(3)]
    if any(run["failed"] for run in runs):
        raise SystemExit(f"some calls failed: {runs}")
    inexact = it.metric("weir_store_fallbacks_total") + it.metric("weir_evaluation_errors_total")
    note = f" ({inexact / it.metric('weir_checks_total'):.2%} not exact)" if inexact else ""
    return f"{statistics.median(run['per_second'] for run in runs):,.0f}{note}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows with one of these in their name")
    parser.add_argument("--without", default="\n", help="leave out the rows with this in their name")
    arguments = parser.parse_args()
    print("| Calls a second | Memory | Redis |\n|---|--:|--:|")
    for name, cell in cells().items():
        if any(word in name for word in arguments.words or [""]) and arguments.without not in name:
            figures = []
            for store in STORES:
                with served(cell.policies, store) as it:
                    figures.append(rate(it, cell))
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
