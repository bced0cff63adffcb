"""One call of `fastnn bench`: which processes run, in what order, and the rows that they give."""

import importlib.util
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from fastnn.bench.worker import Result, in_new_process
from fastnn.errors import RunError, UserError

logger = logging.getLogger("fastnn")

MODES = ("eager", "compile", "graph")


@dataclass
class Session:
    """Timings run one at a time. A process that fails is named in `failures`, and the rest still run."""

    overrides: Sequence[str] = ()
    seconds: float = 1.0
    profile: bool = False
    modes: Sequence[str] = ()  # of the peer
    precompile: bool = False
    failures: list[str] = field(default_factory=list)

    def rows(self, workloads: Sequence[str], configs: Sequence[str] = ()) -> Iterator[Result]:
        if self.modes and importlib.util.find_spec("torch") is None:
            raise UserError("--against torch needs PyTorch: pip install torch")
        ours = self._ours([*((name, True) for name in workloads), *((source, False) for source in configs)])
        if self.precompile:
            ours = iter(self._precompiled(list(ours)))
        for name, result in ours:
            yield _row(name, "fastnn", result["measured"], result)
            for mode in self._modes_for(result):
                theirs = self.attempt(
                    f"{name} torch-{mode}", "peer", spec=result["peer"], mode=mode, seconds=self.seconds
                )
                if theirs:
                    yield _row(name, f"torch-{mode}", theirs, result) | {"precision": result["peer"]["precision"]}

    def _ours(self, sources: Sequence[tuple[str, bool]]) -> Iterator[tuple[str, Result]]:
        ceilings = None
        for source, is_workload in sources:
            name = source if is_workload else Path(source).stem
            result = self.attempt(
                f"{name} fastnn",
                "fastnn",
                source=source,
                is_workload=is_workload,
                overrides=list(self.overrides),
                seconds=self.seconds,
                profile=self.profile,
                for_peer=bool(self.modes),
                ceilings=ceilings if is_workload else None,  # a config may name its own device and precision
            )
            if result:
                ceilings = [result["setting"]["peak_tflops"], result["setting"]["peak_gbs"]]
                yield name, result

    def _modes_for(self, result: Result) -> list[str]:
        if "graph" in self.modes and result["setting"]["device"] == "cpu":
            logger.warning("torch-graph is left out: CUDA graphs need a GPU.")
            return [mode for mode in self.modes if mode != "graph"]
        return list(self.modes)

    def _precompiled(self, results: list[tuple[str, Result]]) -> list[tuple[str, Result]]:
        logger.info("Compiling %d workload(s) for PyTorch, all at once.", len(results))
        with ThreadPoolExecutor(max(1, len(results))) as pool:
            list(
                pool.map(
                    lambda each: self.attempt(f"{each[0]} precompile", "precompile", spec=each[1]["peer"]), results
                )
            )
        return results

    def attempt(self, label: str, task: str, **arguments: object) -> Result | None:
        try:
            return in_new_process(task, **arguments)
        except RunError as error:
            logger.error("%s failed: %s", label, error)
            self.failures.append(label)
            return None


def _row(workload: str, engine: str, measured: Result, ours: Result) -> Result:
    setting, seconds = ours["setting"], measured["ms"] / 1000
    flops, tokens = setting["flops_per_step"], setting["tokens_per_step"]
    return {
        "workload": workload,
        "engine": engine,
        **setting,
        "samples_per_s": setting["batch_size"] / seconds,
        **({"tokens_per_s": tokens / seconds} if tokens else {}),
        "share_of_peak": None if flops is None else flops / seconds / (setting["peak_tflops"] * 1e12),
        **({} if engine == "fastnn" else {"speedup": measured["ms"] / ours["measured"]["ms"]}),
        **measured,
    }
