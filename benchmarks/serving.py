"""Compares `onward serve` under many clients with `onward predict`, on the same images.

    python benchmarks/serving.py MODEL FOLDER [--clients 32] [--rounds 3]

`predict`'s rate leaves out its start: it is from the difference between the folder and one image.
The clients share the server's machine, send one image a request, and keep their connection.
"""

import argparse
import http.client
import json
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

ONWARD = [sys.executable, "-m", "onward"]


def predict_seconds(model: str, source: Path) -> float:
    started = time.monotonic()
    command = [*ONWARD, "predict", f"ckpt_path={model}", f"input={source}"]
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - started


def client(port: int, bodies: list[bytes]) -> list[tuple[int, float]]:
    """Each request's status and seconds."""
    connection, results = http.client.HTTPConnection("127.0.0.1", port), []
    for body in bodies:
        started = time.monotonic()
        connection.request("POST", "/predict", body)
        response = connection.getresponse()
        json.load(response)
        results.append((response.status, time.monotonic() - started))
    connection.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a run or an export")
    parser.add_argument("folder", type=Path, help="of images only")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    files = sorted(path for path in options.folder.rglob("*") if path.is_file())
    bodies = [file.read_bytes() for file in files]
    shares = [bodies[number :: options.clients] for number in range(options.clients)]
    command = [*ONWARD, "serve", f"ckpt_path={options.model}", "port=0"]
    server = psutil.Popen(command, stdout=subprocess.PIPE, text=True)
    try:
        if not (address := re.search(r":(\d+)$", server.stdout.readline())):
            sys.exit("The server did not start.")
        print("| round | predict | serve | share | errors | median wait | memory |")
        print("| --- " * 7 + "|")
        for number in range(1, options.rounds + 1):
            whole, one = (predict_seconds(options.model, p) for p in (options.folder, files[0]))
            started = time.monotonic()
            with ThreadPoolExecutor(options.clients) as pool:
                parts = pool.map(client, [int(address[1])] * len(shares), shares)
                statuses, waits = zip(*(result for part in parts for result in part), strict=True)
            served = len(files) / (time.monotonic() - started)
            predicted = (len(files) - 1) / (whole - one)
            cells = [number, f"{predicted:.1f}/s", f"{served:.1f}/s", f"{served / predicted:.0%}"]
            cells += [len(files) - statuses.count(200), f"{statistics.median(waits):.2f} s"]
            cells += [f"{server.memory_info().rss / 1e6:.0f} MB"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    finally:
        server.terminate()
        server.wait()


if __name__ == "__main__":
    main()
