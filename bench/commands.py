"""Time the commands that read files, on small and large inputs, and print their table in docs/performance.md."""

import json
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from matrix import MANY, TARGET, cells, target
from programs import ROOT, WEIR, policy

LINES = 1_000_000
ID = "7c1d2f0e-5b1a-4c55-9a51-0c7e3f6a9d10"
CLUSTER = "outbound|80||a.shop.svc.cluster.local"


def requests() -> Iterator[tuple[str, str, int, int, str]]:
    """5,000 a second from 100,000 clients of skewed weight, in the order in which they end."""
    dice = random.Random(1)
    for number in range(LINES):
        took, client = int(dice.expovariate(1 / 40)), int(100_000 ** dice.random())
        start = datetime.fromtimestamp(1_800_000_000 + number / 5000 - took / 1000, UTC).isoformat("T", "milliseconds")
        address = f"10.{client >> 16}.{client >> 8 & 255}.{client & 255}:52000"
        path = f"/api/r{dice.randrange(MANY)}/items/{number}"
        yield start.replace("+00:00", "Z"), path, 503 if dice.random() < 0.01 else 200, took, address


def write_logs(folder: Path) -> None:
    nulls = ["connection_termination_details", "requested_server_name", "upstream_transport_failure_reason"]
    with (folder / "text").open("w") as text, (folder / "json").open("w") as in_json:
        for start, path, status, took, address in requests():
            text.write(
                f'[{start}] "GET {path} HTTP/1.1" {status} - via_upstream - "-" 0 512 {took} {took} "-" "shop-app/4.2" '
                f'"{ID}" "a" "10.0.0.9:8080" {CLUSTER} 10.0.0.4:41000 10.96.0.7:80 {address} - default\n'
            )
            fields = {
                "authority": "a",
                "bytes_received": 0,
                "bytes_sent": 512,
                "duration": took,
                "method": "GET",
                "downstream_local_address": "10.96.0.7:80",
                "downstream_remote_address": address,
                "path": path,
                "protocol": "HTTP/1.1",
                "request_id": ID,
                "response_code": status,
                "response_flags": "-",
                "response_code_details": "via_upstream",
                "route_name": "default",
                "start_time": start,
                "upstream_cluster": CLUSTER,
                "upstream_host": "10.0.0.9:8080",
                "user_agent": "shop-app/4.2",
                "upstream_local_address": "10.0.0.4:41000",
                "upstream_service_time": str(took),
                **dict.fromkeys([*nulls, "x_forwarded_for"]),
            }
            in_json.write(json.dumps(fields, separators=(",", ":")) + "\n")


def show(name: str, *words: object) -> None:
    """The best of three runs."""
    runs = []
    for _ in range(3):
        started = time.monotonic()
        child = subprocess.Popen([WEIR, *map(str, words)], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"{name} failed")
        runs.append((time.monotonic() - started, usage.ru_maxrss >> 10))
    print(f"| {name} | {min(runs)[0]:.2f} | {min(runs)[1]} |", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, bucket = Path(name), {"tokenBucket": {"rate": "10/s"}}
        limit = target(key=[{"request": "ClientIP"}], limits=[bucket])
        nodes = [{"key": "k", "value": f"v{n}", "rate_limit": {"unit": "day"}} for n in range(MANY)]
        files = {
            "limit": limit,
            "both": limit + policy("b", TARGET, "CircuitBreakerPolicy"),
            "many": cells()["10,000 rules by path prefix"].policies,
            "regexes": cells()["10,000 by regex, `/api/rN/[0-9]+`"].policies,
            "old": json.dumps({"domain": "old", "descriptors": nodes}),
        }
        for file, text in files.items():
            (folder / file).write_text(text)
        write_logs(folder)
        print("| | Seconds | Peak MiB, never less than this script's |\n|---|--:|--:|")
        show("`validate`, the examples", "validate", ROOT / "examples")
        show("`validate`, 10,000 rules", "validate", folder / "many")
        show("`validate`, 10,000 regexes", "validate", folder / "regexes")
        show("`render envoy`, 10,000 rules", "render", "envoy", "--policies", folder / "many", "--backend=a=[::1]:1")
        show("`import ratelimit`, 10,000 descriptors", "import", "ratelimit", folder / "old")
        for log, form in [("text", "text"), ("json", "JSON")]:
            for file, what in [("limit", "a limit"), ("both", "a limit and a breaker"), ("many", "10,000 rules")]:
                flags = ["--policies", folder / file, "--log", folder / log, "--html", folder / "report"]
                show(f"`simulate`, a million lines of {form}, {what}", "simulate", *flags)


if __name__ == "__main__":
    main()
