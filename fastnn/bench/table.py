"""Results as plain tables."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

Row = dict[str, Any]


class Column(NamedTuple):
    title: str
    width: int  # negative for text, which is set to the left
    show: Callable[[Row], str]


def heading(columns: Sequence[Column]) -> str:
    return _line(columns, (column.title for column in columns))


def line(columns: Sequence[Column], row: Row) -> str:
    return _line(columns, (column.show(row) for column in columns))


def _line(columns: Sequence[Column], cells: Iterable[str]) -> str:
    padded = (cell.ljust(-each.width).rjust(each.width) for each, cell in zip(columns, cells, strict=True))
    return "  ".join(padded).rstrip()


def _rate(row: Row) -> str:
    unit = "tokens" if "tokens_per_s" in row else "samples"
    return f"{row[f'{unit}_per_s']:,.0f} {unit}"


def _startup(row: Row) -> str:
    return f"{row['startup_s']:.1f}" + (" (warm cache)" if row.get("compile_cache") == "warm" else "")


_SHARE = Column("of peak", 7, lambda row: "" if row["share_of_peak"] is None else f"{row['share_of_peak']:.0%}")
STEPS = [
    Column("workload", -16, lambda row: row["workload"]),
    Column("engine", -13, lambda row: row["engine"]),
    Column("ms", 9, lambda row: f"{row['ms']:.3f}"),
    Column("a second", 18, _rate),
    _SHARE,
    Column("GiB", 6, lambda row: f"{row['peak_gib']:.2f}"),
    Column("÷ fastnn", 8, lambda row: f"{row['speedup']:.2f}×" if "speedup" in row else ""),
    Column("start-up s", -10, _startup),
]

_RATES = [
    Column("launches", 8, lambda row: str(row["launches"])),
    Column("ms", 9, lambda row: f"{row['ms']:.3f}"),
    Column("GB/s", 7, lambda row: f"{row['gbs']:.0f}"),
    Column("TFLOP/s", 8, lambda row: f"{row['tflops']:.3g}" if row["tflops"] else ""),
    _SHARE,
]
_OP = Column("op", -48, lambda row: row["op"] if len(row["op"]) <= 48 else "…" + row["op"][-47:])
KERNELS = [_OP, Column("kernel", -32, lambda row: row["kernel"]), *_RATES]


def profile(ops: Sequence[Row]) -> list[str]:
    total = sum(row["ms"] for row in ops)
    columns = [_OP, *_RATES, Column("of step", 7, lambda row: f"{row['ms'] / total:.1%}")]
    closing = f"{sum(row['launches'] for row in ops)} launches, {total:.3f} ms when run one at a time"
    return [heading(columns), *(line(columns, row) for row in ops), closing]


def unfused(rows: Sequence[Row], step_ms: float) -> list[str]:
    """Those that take a thousandth of the step or more."""
    places = Column("line", -24, lambda row: " ".join(row["lines"][:3]))
    columns = [
        Column("left unfused", -32, lambda row: row["op"]),
        *_RATES[:2],
        places,
        Column("why", -1, lambda row: row["why"]),
    ]
    shown = [line(columns, row) for row in rows if row["ms"] >= step_ms / 1000]
    return [heading(columns), *shown] if shown else []


def ceilings(row: Row) -> str:
    gemm, copy = row["peak_tflops"], row["peak_gbs"]
    return f"peak {gemm:.3g} TFLOP/s in a large GEMM, {copy:,.0f} GB/s in a large copy"
