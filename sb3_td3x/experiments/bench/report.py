"""Turns the benchmark's stored results into tables and a chart."""

from pathlib import Path
from statistics import geometric_mean, median

from matplotlib.figure import Figure

from sb3_td3x.experiments.bench import cases, sections
from sb3_td3x.experiments.bench.results import Row, Section
from sb3_td3x.experiments.tables import table

UNMEASURED = "Not measured yet.\n"
CHART = "![Speed-up over SB3 and SBX](results/bench/mlps.png)"  # As docs/performance.md reaches it.
PEERS = ("SB3", "SBX")
# What the summary says, and the section, the row and the peer that it comes from.
HEADLINES = (
    ("Default settings, HalfCheetah", "default", sections.FIRST_STEPS, "SB3"),
    ("64x64 layers, on one core", "tiny", cases.TINY.name, "SB3"),
    ("64x64 layers, on one core", "tiny", cases.TINY.name, "RLtools"),
    ("The `strong` preset, HalfCheetah", "strong", cases.STRONG[1].name, "SB3"),
    ("A changed loss, replayed", "rules", cases.REPLAYED.name, "SB3"),
    ("A changed loss, call by call", "rules", cases.CALL_BY_CALL.name, "SB3"),
    ("A small custom extractor", "networks", cases.EXTRACTOR.name, "SB3"),
    ("`CnnPolicy`", "networks", cases.CNN.name, "SB3"),
)


def _headlines(measured: dict[str, Section]) -> list[tuple[str, str, str]]:
    lines = []
    for peer in PEERS if "mlps" in measured else ():
        ratios = [median(row.speedups(peer)) for row in measured["mlps"].rows]
        result = f"{geometric_mean(ratios):.2f}x (least {min(ratios):.2f}x)"
        lines.append((f"Geometric mean of {len(ratios)} MLP cases", peer, result))
    for title, name, case, peer in HEADLINES:
        for row in measured[name].rows if name in measured else ():
            if row.name == case and peer in row.samples:
                lines.append((title, peer, f"{median(row.speedups(peer)):.2f}x"))
    return lines


def _summary(measured: dict[str, Section]) -> str:
    rows = [
        dict(zip(("A step of `learn()`", "Against", "Speed-up"), line, strict=True)) for line in _headlines(measured)
    ]
    return table(rows) if rows else UNMEASURED


def _machines(measured: dict[str, Section]) -> str:
    """Sections can be run apart, and so on different machines."""
    names: dict[str, list[str]] = {}
    for name, section in measured.items():
        names.setdefault(section.machine, []).append(f"`{name}`")
    return "".join(f"- {', '.join(these)}: {machine}.\n" for machine, these in names.items()) or UNMEASURED


def _chart(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(9, 1 + 0.27 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xlabel="The peer's time for a step over TD3X's (median and range)")
    for offset, peer in zip((-0.2, 0.2), PEERS, strict=True):
        ratios = [row.speedups(peer) for row in rows]
        errors = [[median(one) - min(one) for one in ratios], [max(one) - median(one) for one in ratios]]
        places = [index + offset for index in range(len(rows))]
        axes.barh(places, list(map(median, ratios)), 0.4, xerr=errors, error_kw={"linewidth": 0.7}, label=peer)
    axes.set_yticks(range(len(rows)), [row.name for row in rows], fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.7)
    figure.legend(loc="outside upper center", ncols=len(PEERS))
    figure.savefig(path, dpi=110)


def publish(folder: Path) -> None:
    """Beside the sections' results, write a table for each, ``summary.md``, ``machines.md`` and ``mlps.png``."""
    paths = {name: folder / f"{name}.json" for name in sections.SECTIONS}
    measured = {name: Section.read(path) for name, path in paths.items() if path.exists()}
    texts = dict.fromkeys(paths, UNMEASURED) | {"summary": _summary(measured), "machines": _machines(measured)}
    texts |= {name: table([section.cells(row) for row in section.rows]) for name, section in measured.items()}
    folder.mkdir(parents=True, exist_ok=True)
    if "mlps" in measured:
        _chart(measured["mlps"].rows, folder / "mlps.png")
        texts["mlps"] = f"{CHART}\n\n{texts['mlps']}"
    for name, text in texts.items():
        (folder / f"{name}.md").write_text(text, encoding="utf-8")
