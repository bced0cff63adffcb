// The optimizer's two passes over its flat buffers: the gradient's norm, then the update.
#include "rows.cuh"
#include "update_rules.cuh"

// As `Control` in ops/update.py.
enum Control { RATE, LOSS_SCALE, UPDATES, GOOD_STEPS, MULTIPLIER, APPLIED, GRAD_NORM, LOSS };

constexpr int V = 4, CHUNK = 128;  // a warp's elements belong to one parameter
using Block = Row<V, 256, 1>;

template <typename R> __global__ void sum_squares(const R* __restrict__ gradients, R* parts, i64 count) {
    R total = 0;
    _Pragma("unroll 4") for (i64 at = thread_number() * V; at < count; at += i64(gridDim.x) * blockDim.x * V) {
        Vec<R, V> g = load<V>(gradients + at);
        total += (g[0] * g[0] + g[1] * g[1]) + (g[2] * g[2] + g[3] * g[3]);
    }
    total = Block::combine<Sum>(total);
    if (threadIdx.x == 0) parts[blockIdx.x] = total;
}

// One block: from the squares and `totals` (summed loss, summed weight), decide whether and how far to move.
template <typename R>
__global__ void unscale_and_clip(
    const R* parts, const R* totals, R* control, int part_count, double nominal_weight, double clip_norm,
    int growth_interval) {
    R squares = 0;
    for (int part = threadIdx.x; part < part_count; part += blockDim.x) squares += parts[part];
    squares = Block::combine<Sum>(squares);
    if (threadIdx.x) return;
    R unscale = R(nominal_weight) / (totals[1] * control[LOSS_SCALE]);
    R norm = sqrt(squares) * unscale, loss = totals[0] / totals[1];
    bool applied = fabs(norm) < infinity<R>() && fabs(loss) < infinity<R>();
    control[MULTIPLIER] = unscale * minimum(R(1), R(clip_norm) / (norm + R(1e-6)));
    control[APPLIED] = applied, control[GRAD_NORM] = norm, control[LOSS] = loss;
    control[UPDATES] += applied;
    if (growth_interval) {
        int good = applied ? int(control[GOOD_STEPS]) + 1 : 0;
        control[LOSS_SCALE] *= !applied ? R(0.5) : good == growth_interval ? 2 : 1;
        control[GOOD_STEPS] = good % growth_interval;
    }
}

// It also writes the 16-bit copy, if there is one, so that a step casts no weight.
template <typename R, typename Half, typename Rule>
__global__ void apply_update(
    R* __restrict__ values, Half* __restrict__ half_values, const R* __restrict__ gradients, R* __restrict__ states,
    const i16* __restrict__ group_of_chunk, const R* __restrict__ settings, const R* __restrict__ control, i64 count,
    int setting_count) {
    constexpr int STATES = Rule::STATES, ROOM = STATES ? STATES : 1;
    i64 at = thread_number() * V;
    if (at >= count) return;
    Vec<R, V> value = load<V>(values + at), g = load<V>(gradients + at), state[ROOM];
    UNROLL for (int row = 0; row < STATES; row++) state[row] = load<V>(states + row * count + at);
    int group = group_of_chunk[at / CHUNK];
    if (group < 0 || !control[APPLIED]) return;
    settings += group * setting_count;
    Rule rule(settings + 1, settings[0] * control[RATE], control[UPDATES]);
    UNROLL for (int i = 0; i < V; i++) {
        R own[ROOM];
        UNROLL for (int row = 0; row < STATES; row++) own[row] = state[row][i];
        rule.apply(value[i], g[i] * control[MULTIPLIER], own);
        UNROLL for (int row = 0; row < STATES; row++) state[row][i] = own[row];
    }
    store(values + at, value);
    UNROLL for (int row = 0; row < STATES; row++) store(states + row * count + at, state[row]);
    if (half_values) store(half_values + at, value);
}
