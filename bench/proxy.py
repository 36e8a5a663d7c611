"""Measure what Weir's config costs Envoy, and print the proxy's table in docs/performance.md. Needs wrk."""

import argparse
import json
import re
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from programs import ROOT, WEIR, cpu_seconds, free_port, output, policy, running, served

ENVOY_CPU, OTHERS_CPU = 0, 1
RATE_LIMIT = "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit"
LIMITS = [{"fixedWindow": {"rate": "1000000000/day"}}]
KEYED = {"name": "a", "key": [{"header": "x-api-key"}], "limits": LIMITS}
RULES: dict[str, list[dict[str, Any]]] = {
    **{name: [KEYED] for name in ["keyed", "guarded", "softened", "kept", "answered"]},
    "matched": [{**KEYED, "match": [{"path": {"prefix": "/orders"}, "methods": ["GET"]}]}],
    "many": [{**KEYED, "name": f"r{n}", "match": [{"path": {"prefix": f"/orders/{n}"}}]} for n in range(10_000)],
    "bucket": [{**KEYED, "limits": [{"tokenBucket": {"rate": "1000000/s"}}]}],
    "sliding": [{**KEYED, "limits": [{"slidingWindow": {"rate": "1000000/s"}}]}],
    "paced": [{**KEYED, "limits": [{"leakyBucket": {"rate": "1000000/s"}}]}],
    "leased": [{**KEYED, "limits": [{"concurrency": {"max": 100_000, "leaseTimeout": "2s"}}]}],
    "billed": [{**KEYED, "cost": {"llmTokens": "Total", "estimate": 1}}],
    "local": [{**KEYED, "scope": "PerProxy", "limits": [{"tokenBucket": {"rate": "1000000000/s"}}]}],
}
# Each DegradePolicy's level, and its fallback.
FALLBACKS: dict[str, tuple[int, dict[str, object]]] = {
    "softened": (0, {"respond": {}}),
    "kept": (0, {"stale": {}}),
    "answered": (1, {"respond": {"status": 200}}),
}
BARE, BY_HAND = "Bare Envoy", "A hand-written filter with one header"
# A row's config, the Host that it asks for, and the row that it is compared with.
ROWS = {
    BARE: ("bare", "plain", BARE),
    "A route with no policy, beside routes with some": ("weir", "plain", BARE),
    "A `PerProxy` limit keyed by a header": ("weir", "local", BARE),
    BY_HAND: ("by hand", "plain", BY_HAND),
    "A fixed window keyed by that header": ("weir", "keyed", BY_HAND),
    "The same, matched on path and method": ("weir", "matched", BY_HAND),
    "10,000 rules by path": ("weir", "many", BY_HAND),
    "A token bucket": ("weir", "bucket", BY_HAND),
    "A sliding window": ("weir", "sliding", BY_HAND),
    "A leaky bucket": ("weir", "paced", BY_HAND),
    "A concurrency limit, with its report": ("weir", "leased", BY_HAND),
    "`llmTokens`, with its report": ("weir", "billed", BY_HAND),
    "A limit and a closed breaker": ("weir", "guarded", BY_HAND),
    "Those and an idle `respond`": ("weir", "softened", BY_HAND),
    "A limit and an idle `stale`": ("weir", "kept", BY_HAND),
    "A fallback that is served": ("weir", "answered", BY_HAND),
}


def listener(config: Any) -> Any:
    return config["static_resources"]["listeners"][0]


def manager(config: Any) -> Any:
    return listener(config)["filter_chains"][0]["filters"][0]["typed_config"]


def by_hand(config: Any) -> Any:
    """The usual filter, with the limit headers that Weir also gives."""
    service = {"grpc_service": {"envoy_grpc": {"cluster_name": "weir.checks"}}}
    fields = {"@type": RATE_LIMIT, "domain": "mine", "timeout": "0.25s", "rate_limit_service": service}
    manager(config)["http_filters"].insert(0, {"name": "mine", "typed_config": fields})
    actions = [{"request_headers": {"header_name": "x-api-key", "descriptor_key": "key"}}]
    for host in manager(config)["route_config"]["virtual_hosts"]:
        host["rate_limits"] = [{"actions": actions}]
    return config


def upstream(config: Any) -> Any:
    for host in manager(config)["route_config"]["virtual_hosts"]:
        host["routes"] = [{"match": {"prefix": "/"}, "direct_response": {"status": 200}}]
    return config


@contextmanager
def envoy(cpu: int, config: Any) -> Iterator[tuple[int, int]]:
    port = listener(config)["address"]["socket_address"]["port_value"] = free_port()
    command = [ROOT / ".tools/bin/envoy", "--concurrency", 1, "--disable-hot-restart"]
    with running(cpu, [*command, "--config-yaml", json.dumps(config)], port) as pid:
        yield pid, port


def measure(pid: int, port: int, host: str) -> tuple[float, float]:
    """Envoy's CPU time for a request in µs, and the requests a second."""
    before = cpu_seconds(pid)
    headers = ["-H", f"Host: {host}", "-H", "x-api-key: sk-0123456789abcdef"]
    report = output(OTHERS_CPU, ["wrk", "-t1", "-c32", "-d1s", *headers, f"http://127.0.0.1:{port}/orders/1"])
    found = re.search(r"(\d+) requests in.*Requests/sec:\s*([\d.]+)", report, re.DOTALL)
    if found is None or "Non-2xx" in report:
        raise SystemExit(report)
    return (cpu_seconds(pid) - before) * 1e6 / int(found[1]), float(found[2])


def policies() -> str:
    on = {name: {"targetRefs": [{"kind": "Service", "name": name}]} for name in RULES}
    texts = [policy(name, {**on[name], "rules": rules}) for name, rules in RULES.items()]
    mine = {"name": "a", "descriptor": [{"key": "key"}], "limits": LIMITS}
    texts.append(policy("mine", {"domain": "mine", "rules": [mine]}))
    texts += [policy(name, on[name], "CircuitBreakerPolicy") for name in ["guarded", "softened"]]
    for name, (level, fallback) in FALLBACKS.items():
        when = {"levelAtLeast": 1, "events": ["BreakerOpen", "UpstreamError"]}
        spec = {**on[name], "level": level, "rules": [{"name": "a", "when": when, "fallback": [fallback]}]}
        texts.append(policy(name, spec, "DegradePolicy"))
    return "".join(texts)


def run(store: str, rounds: int) -> list[dict[str, tuple[float, float]]]:
    with ExitStack() as stack:
        weir = stack.enter_context(served(policies(), store, OTHERS_CPU))
        none = weir.policies.with_name("none")
        none.touch()

        def render(file: Path, port: int) -> Any:
            backends = [f"--backend={name}=127.0.0.1:{port}" for name in ["plain", *RULES]]
            command = [WEIR, "render", "envoy", "--policies", file, f"--weir=127.0.0.1:{weir.port}", *backends]
            return json.loads(output(OTHERS_CPU, [*command, "--output=json"]))

        _, shop = stack.enter_context(envoy(OTHERS_CPU, upstream(render(none, 1))))
        configs = {"bare": render(none, shop), "weir": render(weir.policies, shop)}
        configs["by hand"] = by_hand(render(none, shop))
        proxies = {name: stack.enter_context(envoy(ENVOY_CPU, config)) for name, config in configs.items()}
        return [{name: measure(*proxies[it], host) for name, (it, host, _) in ROWS.items()} for _ in range(rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    runs, on_redis = run("memory", parser.parse_args().rounds), run("redis", 1)
    print("| | µs | Ratio | Requests a second | On Redis |\n|---|--:|---|--:|--:|")
    for name, (_, _, base) in ROWS.items():
        micros, rate = map(statistics.median, zip(*(it[name] for it in runs), strict=True))
        ratio = statistics.median(it[name][0] / it[base][0] for it in runs)
        compared = f"{ratio:.2f} of {'bare' if base == BARE else 'hand-written'}" if base != name else ""
        print(f"| {name} | {micros:.0f} | {compared} | {rate:,.0f} | {on_redis[0][name][1]:,.0f} |")


if __name__ == "__main__":
    main()
