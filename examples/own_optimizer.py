"""AdaBelief, written as for PyTorch: Adam, with the gradient's variance in the place of its mean square."""

import fastnn


class AdaBelief(fastnn.optim.Optimizer):
    def __init__(self, params, lr: float = 3e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-12):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    @fastnn.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for p in group["params"]:
                if p.grad is None:
                    continue
                state = self.state[p]
                if not state:
                    state.update(step=0, mean=fastnn.zeros_like(p), variance=fastnn.zeros_like(p))
                state["step"] += 1
                surprise = p.grad - state["mean"].lerp_(p.grad, 1 - beta1)
                state["variance"].lerp_(surprise.square(), 1 - beta2).add_(group["eps"])
                deviation = (state["variance"] / (1 - beta2 ** state["step"])).sqrt()
                p.addcdiv_(state["mean"], deviation, value=-group["lr"] / (1 - beta1 ** state["step"]))
