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

template <typename R> struct RAdam {
    static constexpr int STATES = 2;
    R rate1, rate2, eps, l2, retained, step;
    bool adaptive;

    RAdam(const R* settings, R lr, R updates)
        : rate1(settings[0]), rate2(settings[1]), eps(settings[4]), l2(settings[5]), retained(1 - lr * settings[6]) {
        // In double: early on, `length` is a small difference of two large numbers.
        double log_beta2 = settings[3], correction2 = -expm1(updates * log_beta2);
        double longest = -2 / expm1(log_beta2) - 1, length = longest - 2 * updates * (1 - correction2) / correction2;
        adaptive = length > 5;
        step = lr / -expm1(updates * settings[2]);
        if (adaptive) {
            step *= sqrt(correction2 * (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length));
        }
    }

    void apply(R& value, R g, R* states) const {
        R &mean = states[0], &square = states[1];
        g += l2 * value;
        mean += rate1 * (g - mean);
        square += rate2 * (g * g - square);
        value = value * retained - step * (adaptive ? mean / (sqrt(square) + eps) : mean);
    }
};

template <typename R> struct RMSprop {
    static constexpr int STATES = 3;
    R lr, rate, eps, weight_decay, momentum;
    bool centered;

    RMSprop(const R* settings, R lr, R)
        : lr(lr), rate(settings[0]), eps(settings[1]), weight_decay(settings[2]), momentum(settings[3]),
          centered(settings[4]) {}

    void apply(R& value, R g, R* states) const {
        R &square = states[0], &velocity = states[1], &mean = states[2];
        g += weight_decay * value;
        square += rate * (g * g - square);
        if (centered) mean += rate * (g - mean);
        velocity = momentum * velocity + g / (sqrt(maximum(square - mean * mean, R(0))) + eps);
        value -= lr * velocity;
    }
};

template <typename R> struct Adagrad {
    static constexpr int STATES = 1;
    R step, weight_decay, initial, eps;

    Adagrad(const R* settings, R lr, R updates)
        : step(lr / (1 + (updates - 1) * settings[0])), weight_decay(settings[1]), initial(settings[2]),
          eps(settings[3]) {}

    void apply(R& value, R g, R* states) const {
        g += weight_decay * value;
        states[0] += g * g;
        value -= step * g / (sqrt(states[0] + initial) + eps);
    }
};

template <typename R> struct Adadelta {
    static constexpr int STATES = 2;
    R lr, rate, eps, weight_decay;

    Adadelta(const R* settings, R lr, R) : lr(lr), rate(settings[0]), eps(settings[1]), weight_decay(settings[2]) {}

    void apply(R& value, R g, R* states) const {
        R &square = states[0], &moved = states[1];
        g += weight_decay * value;
        square += rate * (g * g - square);
        R delta = g * sqrt((moved + eps) / (square + eps));
        moved += rate * (delta * delta - moved);
        value -= lr * delta;
    }
};

template <typename R> struct Lion {
    static constexpr int STATES = 1;
    R lr, rate1, rate2, retained;

    Lion(const R* settings, R lr, R) : lr(lr), rate1(settings[0]), rate2(settings[1]), retained(1 - lr * settings[2]) {}

    void apply(R& value, R g, R* states) const {
        R &mean = states[0], blend = mean + rate1 * (g - mean);
        value = value * retained - lr * (blend > 0 ? 1 : blend < 0 ? -1 : blend);
        mean += rate2 * (g - mean);
    }
};

// For a matrix this leaves the direction in the second state, for `optim/muon.py` to orthogonalise and apply.
template <typename R> struct Muon {
    static constexpr int STATES = 2;
    Adam<R> adam;
    bool is_matrix, nesterov;
    R rate;

    Muon(const R* settings, R lr, R updates)
        : adam(settings, lr, updates), is_matrix(settings[7]), nesterov(settings[8]), rate(settings[9]) {}

    void apply(R& value, R g, R* states) const {
        if (!is_matrix) return adam.apply(value, g, states);
        R& mean = states[0];
        mean += rate * (g - mean);
        states[1] = nesterov ? mean + rate * (g - mean) : mean;
        value *= adam.retained;
    }
};
