"""Time a step of each example with diffqr's core, and with the framework's own QR in its place."""

import argparse
import importlib
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import runner

import diffqr

EXAMPLES = ("kalman", "mps", "soap", "varpro")
ROUTES = ("auto", "never")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=runner.BACKENDS, default="numpy")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:1, ...")
    parser.add_argument("--example", nargs="+", choices=EXAMPLES, default=EXAMPLES)
    given = parser.parse_args()
    examples = {name: importlib.import_module(name) for name in given.example}

    def run(name: str, core: str, count: int) -> runner.Run:
        step, problem = examples[name].step, examples[name].problem()
        return runner.iterate(step, *problem, count, given.backend, given.device, core)

    if given.device != "cpu" and given.backend in ("jax", "cupy"):
        # Compiling is most of their wait, so it is done side by side, once the device has started.
        x = np.eye(2, dtype=np.float32)
        diffqr.qr(diffqr.from_dlpack(x, backend=given.backend, device=given.device))
        with ThreadPoolExecutor() as pool:
            for name, core in itertools.product(examples, ROUTES):
                pool.submit(run, name, core, 2)

    print("| Example | Backend | Core, ms | Framework's QR, ms | Ratio |\n|---|---|--:|--:|--:|")
    for name in examples:
        ours, theirs = (run(name, core, 6) for core in ROUTES)
        if not math.isclose(ours.losses[-1], theirs.losses[-1], rel_tol=1e-6):
            raise SystemExit(f"{name}: the losses differ, {ours.losses} and {theirs.losses}")
        figures = ours.milliseconds, theirs.milliseconds, theirs.milliseconds / ours.milliseconds
        print(f"| {name} | {given.backend} |", *[f"{x:.2f} |" for x in figures], flush=True)


if __name__ == "__main__":
    main()
