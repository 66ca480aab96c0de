"""A report as a picture: one line for each problem, one panel for each op."""

from pathlib import Path

from diffqr.cli.bench._report import Report

# The key, its name in the legend, its marker and its colour.
_SERIES = (
    ("torch_ms", "torch", "s", "#d55e00"),
    ("jax_ms", "JAX", "^", "#009e73"),
    ("cupy_ms", "CuPy", "v", "#cc79a7"),
    ("call_ms", "diffqr, through {framework}", "o", "#0072b2"),
    ("alike_ms", "diffqr, through the fastest peer", "+", "black"),
)
_TITLES = {"pullback": "qr, forward and backward"}


def plot(report: Report, path: Path) -> None:
    """Draw the whole-call times of `report` to `path`, in the format that its suffix names."""
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError as error:
        raise SystemExit("bench: --plot needs matplotlib: pip install matplotlib") from error

    rows = [row for row in report["rows"] if "call_ms" in row]
    if not rows:
        raise SystemExit("bench: --plot needs a report with timed workloads, or a sweep.")
    problems = list(dict.fromkeys(row["problem"] for row in rows))
    ops = list(dict.fromkeys(row.get("op", "qr") for row in rows))
    figure = Figure(
        figsize=(2.5 + 3.2 * len(ops), 1.6 + 0.22 * len(problems)), layout="constrained"
    )
    panels = figure.subplots(1, len(ops), sharex=True, sharey=True, squeeze=False)[0]
    legend = {}
    for op, panel in zip(ops, panels, strict=True):
        for key, name, marker, colour in _SERIES:
            if timed := [row for row in rows if row.get("op", "qr") == op and key in row]:
                places = [problems.index(row["problem"]) for row in timed]
                times = [row[key] for row in timed]
                points = panel.scatter(times, places, s=22, marker=marker, color=colour)
                legend[name.format_map(report)] = points
        panel.set(title=_TITLES.get(op, op), xscale="log", xlabel="whole call, ms", axisbelow=True)
        panel.grid(color="0.9")
    panels[0].set_yticks(range(len(problems)), problems, fontsize=8)
    panels[0].set_ylim(len(problems) - 0.5, -0.5)
    figure.suptitle(report["card"])
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none"}):  # text stays text, and the file stays small
        figure.savefig(path)
