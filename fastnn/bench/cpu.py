"""`python -m fastnn.bench.cpu [NAME]...`: fastnn and PyTorch take turns on the CPU, in one process.

A shared machine's speed drifts by the minute, and only alternating rounds expose both to the same drift. Both engines
take their number of threads from OMP_NUM_THREADS.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Mapping

from fastnn.bench.matching import describe_for_peer
from fastnn.bench.measure import assemble_source, last_loss
from fastnn.bench.peer.measure import prepare

Engines = Mapping[str, Callable[[], object]]

ROUNDS, _ROUND_SECONDS = 7, 0.3
_PAUSE = 0.05  # seconds, for the other engine's threads to stop spinning
_CHAT_MODEL, _PROMPT, _TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "Once upon a time", 64
TRAININGS = {
    "cnn-small": ([], ["eager", "compile"]),
    "gpt-mini": ([], ["eager", "compile"]),
    "resnet18-32": (["train.batch_size=32"], ["eager"]),
    "own-speedrun": (["model.depth=2", "model.context=256", "train.batch_size=2"], ["eager"]),
}


def alternate(engines: Engines, clock: Callable[[], float] = time.perf_counter) -> dict[str, list[float]]:
    """Milliseconds a call, in each round. A round's first call is not timed: it warms the caches."""
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(ROUNDS):
        for name, call in engines.items():
            time.sleep(_PAUSE)
            call()
            start, calls = clock(), 0
            while clock() < start + _ROUND_SECONDS:
                call()
                calls += 1
            times[name].append(1000 * (clock() - start) / calls)
    return times


def training(workload: str) -> dict[str, list[float]]:
    overrides, modes = TRAININGS[workload]
    setup = assemble_source(workload, True, ["device=cpu", *overrides])
    peers = {f"torch-{mode}": prepare(describe_for_peer(setup), mode) for mode in modes}
    times = alternate({"fastnn": setup.step.run} | {k: functools.partial(step, *x) for k, (step, x) in peers.items()})
    last_loss(setup.step)
    return times


def decoding() -> dict[str, list[float]]:
    """Greedy, in float32, from the text of the prompt to that of the answer."""
    import transformers

    from fastnn.infer import Generator, load

    ours = Generator(load(f"hf:{_CHAT_MODEL}", "cpu"), _TOKENS, temperature=0, stop_at_end_of_text=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(_CHAT_MODEL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(_CHAT_MODEL)

    def theirs() -> object:
        lengths = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
        return tokenizer.decode(
            model.generate(**tokenizer(_PROMPT, return_tensors="pt"), do_sample=False, **lengths)[0]
        )

    return alternate({"fastnn": lambda: "".join(ours.stream(_PROMPT)), "transformers": theirs})


def report(name: str, times: Mapping[str, list[float]]) -> None:
    for engine, own in times.items():
        ratio = statistics.median(own) / statistics.median(times["fastnn"])
        print(f"{name:13} {engine:13} {statistics.median(own):7.1f} ms ({min(own):.1f} to {max(own):.1f}) {ratio:5.2f}")


if __name__ == "__main__":
    for _name in sys.argv[1:] or [*TRAININGS, "decoding"]:
        report(_name, decoding() if _name == "decoding" else training(_name))
