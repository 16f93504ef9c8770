"""Results as a Markdown table, and the headline ones as a chart."""

from typing import Any

Result = dict[str, Any]

HEADER = ("Work", "Model", "Input", "Ours", "Peer", "Its best setting", "Speed-up", "Target", "Peak GB", "Of peak rate")
# The coCondenser paper's MS MARCO run: 8 epochs over the 3.2 million documents.
PAPER_DOCUMENTS = 8 * 3_213_835


def is_met(result: Result) -> bool:
    if "peer" in result:
        return speedup(result) >= result["target"]
    return not result["target"] or result["seconds"] <= result["target"]


def speedup(result: Result) -> float:
    return result["peer"]["seconds"] / result["seconds"]


def _seconds(value: float) -> str:
    return f"{1000 * value:.0f} ms" if value < 0.9995 else f"{value:.3g} s"


def table_line(result: Result) -> str:
    peer = result.get("peer")
    work = result["work"] + ("" if result["interface"] == "Python" else f" ({result['interface']})")
    against = [_seconds(peer["seconds"]), peer["setting"], f"**{speedup(result):.2f}x**"] if peer else [""] * 3
    target = f"{result['target']:g}{'x' if peer else ' s'}" if result["target"] else ""
    memory = " / ".join(f"{own['peak_bytes'] / 1e9:.2f}" for own in (result, peer) if own)
    share = f"{result['products'] / result['seconds'] / result['rate']:.0%}" if result["products"] else ""
    cells = [work, result["model"], result["input"], _seconds(result["seconds"]), *against]
    return _line([*cells, target + ("" if is_met(result) else ", missed"), memory, share])


def table_head() -> str:
    return f"{_line(HEADER)}\n{'|---' * len(HEADER)}|"


def _line(cells: Any) -> str:
    return f"| {' | '.join(cells)} |"


def throughput(result: Result) -> str:
    line = f"{result['name']}: {result['tokens'] / result['seconds']:,.0f} tokens per second"
    if not result["work"].startswith("coCondenser"):
        return f"{line}."
    hours = PAPER_DOCUMENTS / result["batch_size"] * result["seconds"] / 3600
    span = result["tokens"] / (2 * result["batch_size"])
    return f"{line}. With these spans of {span:.0f} tokens, the paper's MS MARCO run would take {hours:,.1f} hours."


def draw_chart(results: list[Result], path: str) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    shown = [result for result in reversed(results) if result["headline"]]
    figure = Figure(figsize=(7.5, 0.9 + 0.27 * len(shown)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{result['headline']} ({result['model'].split()[0]})" for result in shown]
    bars = axes.barh(labels, list(map(speedup, shown)), color="#2a6fb0")
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    figure.supxlabel("Speed against sentence-transformers (pre-training: the authors' algorithm)", fontsize=9)
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
