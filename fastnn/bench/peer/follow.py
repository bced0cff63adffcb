"""The peer beside fastnn, from the same weights and on the same batches: both must compute the same."""

import torch

from fastnn.bench.matching import describe_for_peer
from fastnn.bench.peer.models import build_model
from fastnn.bench.peer.step import PeerStep, tune_libraries
from fastnn.core.modes import no_grad
from fastnn.trainer.assemble import TrainSetup


def paired_losses(setup: TrainSetup, steps: int) -> tuple[list[float], list[float]]:
    """Each step's loss in fastnn and in eager PyTorch. Their random numbers differ: use no dropout or augmentation."""
    spec = describe_for_peer(setup)
    model = build_model(spec["model"], spec["info"])
    model.load_state_dict({name: torch.from_numpy(each.numpy()) for name, each in setup.model.state_dict().items()})
    tune_libraries(spec["precision"])
    peer, theirs = PeerStep(model, spec), []
    for number in range(steps):
        setup.batches.prepare(number)
        with no_grad():
            inputs, targets = (torch.from_numpy(each.numpy()) for each in setup.batches.batch(setup.step.key).values())
        inputs = inputs if inputs.is_floating_point() else inputs.long()
        for group in peer.optimizer.param_groups:
            group["lr"] = spec["optimizer"]["lr"] * setup.rate(number)
        theirs.append(peer(inputs.to(peer.device), targets.long().to(peer.device)).item())
        setup.step.run()
    return [record.loss for record in setup.step.collect()()], theirs
