// Each optimizer's arithmetic for one element. Its `Rule`, in `optim/`, has the NumPy form and lists `settings`.
// A rule is constructed once a thread, with the learning rate and the number of updates counting this one.
#pragma once
#include "common.cuh"

template <typename R> struct Sgd {
    static constexpr int STATES = 1;
    R lr, momentum, gain, weight_decay;
    bool nesterov;

    Sgd(const R* settings, R lr, R updates)
        : lr(lr), momentum(settings[0]), gain(momentum && updates > 1 ? 1 - settings[1] : 1),
          weight_decay(settings[2]), nesterov(settings[3]) {}

    void apply(R& value, R g, R* states) const {
        R& velocity = states[0];
        g += weight_decay * value;
        velocity = momentum * velocity + gain * g;
        value -= lr * (nesterov ? g + momentum * velocity : velocity);
    }
};

template <typename R> struct Adam {
    static constexpr int STATES = 2;
    R rate1, rate2, eps, l2, retained, step;

    Adam(const R* settings, R lr, R updates)
        : rate1(settings[0]), rate2(settings[1]), l2(settings[5]), retained(1 - lr * settings[6]) {
        R correction1 = -expm1(updates * settings[2]), correction2 = sqrt(-expm1(updates * settings[3]));
        eps = settings[4] * correction2;
        step = lr * correction2 / correction1;
    }

    void apply(R& value, R g, R* states) const {
        R &mean = states[0], &square = states[1];
        g += l2 * value;
        mean += rate1 * (g - mean);
        square += rate2 * (g * g - square);
        value = value * retained - step * (mean / (sqrt(square) + eps));
    }
};
