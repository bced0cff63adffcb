// One change to each image, drawn from a policy's table. `ops/augment_policy.py` has the same in NumPy.
//
// A block takes a whole image, so a change that needs its histogram counts it in shared memory first.
#include "random.cuh"

constexpr int IGNORED = -100, LEVELS = 256, ROW_LENGTH = 7;

enum Change { NONE, WARP, BRIGHTNESS, SATURATION, CONTRAST, SHARPNESS, POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE };

inline int level_of(float value) { return int(fminf(fmaxf(value + 0.5f, 0.0f), 255.0f)); }

template <int C> inline float grey_of(const float* colour) {
    if constexpr (C == 3) return 0.299f * colour[0] + 0.587f * colour[1] + 0.114f * colour[2];
    else return colour[0];
}

template <int C> struct Picture {
    const float* values;
    int height, width;

    bool holds(int y, int x) const { return u32(y) < u32(height) && u32(x) < u32(width); }
    const float* operator()(int y, int x) const { return values + (i64(y) * width + x) * C; }

    float bilinear(float down, float across, int c, float fill) const {
        int above = int(floorf(down)), before = int(floorf(across));
        auto at = [&](int y, int x) { return holds(y, x) ? (*this)(y, x)[c] : fill; };
        float upper = at(above, before), lower = at(above + 1, before);
        upper += (at(above, before + 1) - upper) * (across - before);
        lower += (at(above + 1, before + 1) - lower) * (across - before);
        return upper + (lower - upper) * (down - above);
    }

    // Pillow's SMOOTH filter, which leaves the border alone.
    float smoothed(int y, int x, int c) const {
        if (!holds(y - 1, x - 1) || !holds(y + 1, x + 1)) return (*this)(y, x)[c];
        float sum = 4 * (*this)(y, x)[c];
        UNROLL for (int tap = 0; tap < 9; tap++) sum += (*this)(y + tap / 3 - 1, x + tap % 3 - 1)[c];
        return sum / 13;
    }
};

template <int C> struct Histogram {
    int counts[C][LEVELS];  // once summed up: how many pixels lie below each level
    int lowest[C], highest[C];
    float mean[C];

    void count(const float* values, int pixels) {
        for (int at = threadIdx.x; at < C * LEVELS; at += blockDim.x) counts[at / LEVELS][at % LEVELS] = 0;
        __syncthreads();
        for (int at = threadIdx.x; at < pixels * C; at += blockDim.x) atomicAdd(&counts[at % C][level_of(values[at])], 1);
        __syncthreads();
        if (threadIdx.x < C) sum_up(threadIdx.x);
        __syncthreads();
    }

    void sum_up(int c) {
        int below = 0;
        i64 total = 0;
        for (int level = 0; level < LEVELS; level++) {
            int here = counts[c][level];
            if (here && !below) lowest[c] = level;
            if (here) highest[c] = level;
            counts[c][level] = below;
            below += here, total += i64(here) * level;
        }
        mean[c] = float(total) / below;
    }

    float stretched(float value, int c) const {
        int span = highest[c] - lowest[c];
        return span ? (value - lowest[c]) * (255.0f / span) : value;
    }

    float equalized(float value, int c) const {
        int step = counts[c][highest[c]] / 255;
        return step ? (counts[c][level_of(value)] + step / 2) / step : value;
    }
};

template <int C>
inline float recoloured(const Picture<C>& picture, int y, int x, int c, Change change, float amount, const Histogram<C>& histogram) {
    float value = picture(y, x)[c];
    auto away_from = [&](float plain) { return plain + (value - plain) * amount; };
    switch (change) {
        case BRIGHTNESS: return away_from(0);
        case SATURATION: return away_from(grey_of<C>(picture(y, x)));
        case CONTRAST: return away_from(grey_of<C>(histogram.mean));
        case SHARPNESS: return away_from(picture.smoothed(y, x, c));
        case POSTERIZE: return level_of(value) / int(amount) * int(amount);
        case SOLARIZE: return level_of(value) < amount ? value : 255 - value;
        case AUTOCONTRAST: return histogram.stretched(value, c);
        default: return histogram.equalized(value, c);
    }
}

template <int C>
__global__ void __launch_bounds__(1024) apply_policy(
    const float* __restrict__ pixels, const i64* __restrict__ masks, const float* __restrict__ policy, const i64* key,
    float* __restrict__ out, i64* __restrict__ out_masks, i64 site, int first_sample, int whole_batch, int rows,
    int height, int width, float fill) {
    __shared__ Histogram<C> histogram;
    i64 first = i64(blockIdx.x) * height * width;
    Picture<C> picture = {pixels + first * C, height, width};
    float draw = uniform(stream_of(key, site), (first_sample + blockIdx.x) % whole_batch);
    const float* row = policy + int(draw * rows) * ROW_LENGTH;
    Change change = Change(int(row[0]));
    if (change == CONTRAST || change >= AUTOCONTRAST) histogram.count(picture.values, height * width);

    float middle_y = (height - 1) * 0.5f, middle_x = (width - 1) * 0.5f;
    for (int at = threadIdx.x; at < height * width; at += blockDim.x) {
        int y = at / width, x = at % width;
        float* result = out + (first + at) * C;
        if (change == WARP) {
            float down = row[1] * (y - middle_y) + row[2] * (x - middle_x) + (row[3] + middle_y);
            float across = row[4] * (y - middle_y) + row[5] * (x - middle_x) + (row[6] + middle_x);
            UNROLL for (int c = 0; c < C; c++) result[c] = picture.bilinear(down, across, c, fill);
            y = int(floorf(down + 0.5f)), x = int(floorf(across + 0.5f));
        } else if (change == NONE) {
            UNROLL for (int c = 0; c < C; c++) result[c] = picture(y, x)[c];
        } else {
            UNROLL for (int c = 0; c < C; c++) {
                result[c] = fminf(fmaxf(recoloured(picture, y, x, c, change, row[1], histogram), 0.0f), 255.0f);
            }
        }
        if (masks) out_masks[first + at] = picture.holds(y, x) ? masks[first + y * width + x] : IGNORED;
    }
}
