"""Printing measurements as the rows of a Markdown table."""

from .timing import interleaved


def line(work, ours, ratio, target=""):
    print(f"| {work} | {ours} | {ratio} | {target} |", flush=True)


def table(rows, rounds):
    for row in rows:
        with row.context():
            times = interleaved(row.contestants, rounds, row.calls)
        peers = [name for name in times if name != "declop" and not name.startswith("floor of")]
        ratios = [f"{times.ratio('declop', peer):.2f}x {peer} ({times.typical(peer):.1f})" for peer in peers]
        targets = ", ".join(f"{target}x {peer}" for peer, target in row.targets.items())
        line(row.work, f"{times.typical('declop'):.1f} µs", ", ".join(ratios), targets)
        for floor in (name for name in times if name.startswith("floor")):
            ratios = [f"{times.ratio(floor, peer):.2f}x {peer}" for peer in row.targets]
            line(f"the {floor}", f"{times.typical(floor):.1f} µs", ", ".join(ratios))
