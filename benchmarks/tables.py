"""Print Markdown tables, one row at a time."""

from collections.abc import Iterable, Iterator

from benchmarks.timing import Job, Result

TIMING_HEADER = [
    "Job",
    "Model",
    "Points",
    "Times",
    "First call",
    "Later calls",
    "Peak GB",
    "Fastest peer",
    "Ratio",
    "Growth",
]


def print_table(title: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)


def format_timing_rows(results: Iterable[Result]) -> Iterator[list[str]]:
    """Format the results. Growth is the time relative to the same job on a tenth of the points."""
    seen: dict[Job, Result] = {}
    for result in results:
        job, first, later, peak_bytes, peer, peer_seconds = seen[result.job] = result
        smaller = seen.get(job._replace(point_count=job.point_count // 10))
        growth = ""
        if job.point_count >= 1_000_000 and smaller:
            if later and smaller.later_seconds:
                growth = f"{later / smaller.later_seconds:.1f}×"
            else:
                growth = f"{first / smaller.first_seconds:.1f}×"
        ratio = f"{peer_seconds / later:.1f}×" if peer_seconds and later else ""
        times = [_format_duration(first), _format_duration(later), f"{peak_bytes / 1e9:.2f}"]
        yield [job.name, job.model, f"{job.point_count:,}", job.times, *times, peer, ratio, growth]


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3)
    return f"{seconds * scale:.3g}\N{NO-BREAK SPACE}{unit}"
