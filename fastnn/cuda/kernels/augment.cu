// From stored pixels to a training batch in one launch. `ops/augment.py` has the same in NumPy.
//
// Every thread works out its sample's random choices for itself, which is cheaper than a launch that would
// store them. The switches are the same for all threads, so one variant serves training and validation.
#include "random.cuh"

constexpr int IGNORED = -100;

enum Draw {
    CROP_Y, CROP_X, CROP_AREA, CROP_RATIO, FLIP, BRIGHTNESS, CONTRAST, SATURATION, HUE,
    ERASE, ERASE_Y, ERASE_X, ERASE_AREA, ERASE_RATIO, MIX, MIX_KIND, MIX_SHARE, MIX_Y, MIX_X, DRAWS
};

struct Rendering {
    i64 site;
    int steps, row_length, first_sample, whole_batch, classes, quantiles;
    int stored_height, stored_width, height, width, box_top, box_left, box_height, box_width;
    int padding, reflects, flips, flips_vertically, resamples, recolours, mixes;
    float grey, crop_low, crop_high, crop_log_ratio, jitter, hue;
    float erase, erase_low, erase_high, erase_log_ratio, cutmix_share, mix_probability;
};

struct Draws {
    u64 stream;
    i64 first;
    float operator()(Draw which) const { return uniform(stream, first + which); }
    float between(Draw which, float low, float high) const { return low + (high - low) * (*this)(which); }
    int whole_below(Draw which, int limit) const { return int((*this)(which) * limit); }
};

struct Sides { float height, width; };

// Of a box with a share `area` of the image. Where one side would not fit, the other makes up for it.
inline Sides sides_of(float area, float draw, float log_ratio, int height, int width) {
    float pixels = area * (height * width);
    float box_height = sqrtf(pixels * expf((2 * draw - 1) * log_ratio));
    box_height = fminf(fmaxf(box_height, pixels / width), float(height));
    return {box_height, fminf(pixels / box_height, float(width))};
}

struct Box {
    int top, left, height, width;
    bool holds(int y, int x) const { return u32(y - top) < u32(height) && u32(x - left) < u32(width); }
};

inline Box placed(Sides sides, const Draws& draws, Draw row, Draw column, const Rendering& how) {
    int height = int(sides.height + 0.5f), width = int(sides.width + 0.5f);
    return {draws.whole_below(row, how.height - height + 1), draws.whole_below(column, how.width - width + 1), height, width};
}

inline int reflected(int place, int size) { return place < 0 ? -place : place < size ? place : 2 * (size - 1) - place; }

inline float luma_of(const Vec<float, 3>& rgb) { return 0.299f * rgb[0] + 0.587f * rgb[1] + 0.114f * rgb[2]; }

// Where a pixel of the result lies in the stored image, unless it is padding.
struct Source { float down, across; bool inside; };

template <typename T, int C> struct Sample {
    const T* image;
    i64 first_pixel;
    int shift_y = 0, shift_x = 0;
    bool flipped = false, upside_down = false;
    float top, left, step_y, step_x;
    float brightness = 1, contrast = 1, saturation = 1, hue_cos = 1, hue_sin = 0;
    Box erased = {};

    void choose(const T* images, i64 id, const Draws& draws, const Rendering& how) {
        first_pixel = id * how.stored_height * how.stored_width;
        image = images + first_pixel * C;
        if (how.padding) {
            shift_y = draws.whole_below(CROP_Y, 2 * how.padding + 1) - how.padding;
            shift_x = draws.whole_below(CROP_X, 2 * how.padding + 1) - how.padding;
        }
        int quarter = draws.whole_below(FLIP, 4);  // one draw decides both flips
        flipped = how.flips && quarter < 2, upside_down = how.flips_vertically && quarter % 2 == 0;
        if (how.resamples) {
            Sides seen = {float(how.box_height), float(how.box_width)};
            top = how.box_top, left = how.box_left;
            if (how.crop_high > 0) {
                float area = draws.between(CROP_AREA, how.crop_low, how.crop_high);
                seen = sides_of(area, draws(CROP_RATIO), how.crop_log_ratio, how.stored_height, how.stored_width);
                top = draws(CROP_Y) * (how.stored_height - seen.height);
                left = draws(CROP_X) * (how.stored_width - seen.width);
            }
            step_y = seen.height / how.height, step_x = seen.width / how.width;
        }
        if (how.recolours) {
            brightness = draws.between(BRIGHTNESS, 1 - how.jitter, 1 + how.jitter);
            contrast = draws.between(CONTRAST, 1 - how.jitter, 1 + how.jitter);
            saturation = draws.between(SATURATION, 1 - how.jitter, 1 + how.jitter);
            float angle = draws.between(HUE, -how.hue, how.hue) * 6.28318531f;
            hue_cos = cosf(angle), hue_sin = sinf(angle) * 0.57735027f;
        }
        if (draws(ERASE) < how.erase) {
            float area = draws.between(ERASE_AREA, how.erase_low, how.erase_high);
            Sides sides = sides_of(area, draws(ERASE_RATIO), how.erase_log_ratio, how.height, how.width);
            erased = placed(sides, draws, ERASE_Y, ERASE_X, how);
        }
    }

    float stored(int row, int column, int channel, const Rendering& how) const {
        return image[(i64(row) * how.stored_width + column) * C + channel];
    }

    Source source(int y, int x, const Rendering& how) const {
        y = (upside_down ? how.height - 1 - y : y) + shift_y, x = (flipped ? how.width - 1 - x : x) + shift_x;
        int row = reflected(y, how.height), column = reflected(x, how.width);
        bool inside = how.reflects || (row == y && column == x);
        if (!how.resamples) return {float(how.box_top + row), float(how.box_left + column), inside};
        return {fminf(fmaxf(top + (row + 0.5f) * step_y - 0.5f, 0.0f), how.stored_height - 1.0f),
                fminf(fmaxf(left + (column + 0.5f) * step_x - 0.5f, 0.0f), how.stored_width - 1.0f), inside};
    }

    template <typename M> i64 label(const M* masks, int y, int x, const Rendering& how) const {
        auto [down, across, inside] = source(y, x, how);
        return inside ? masks[first_pixel + i64(down + 0.5f) * how.stored_width + int(across + 0.5f)] : IGNORED;
    }

    Vec<float, C> moved(int y, int x, const Rendering& how) const {
        Vec<float, C> values = {};
        auto [down, across, inside] = source(y, x, how);
        if (!inside) return values;
        if (!how.resamples) {
            UNROLL for (int c = 0; c < C; c++) values[c] = stored(int(down), int(across), c, how);
            return values;
        }
        int above = int(down), below = min(above + 1, how.stored_height - 1);
        int before = int(across), after = min(before + 1, how.stored_width - 1);
        down -= above, across -= before;
        UNROLL for (int c = 0; c < C; c++) {
            float upper = stored(above, before, c, how), lower = stored(below, before, c, how);
            upper += (stored(above, after, c, how) - upper) * across;
            lower += (stored(below, after, c, how) - lower) * across;
            values[c] = upper + (lower - upper) * down;
        }
        return values;
    }

    void recolour(Vec<float, C>& values, const Rendering& how) const {
        if constexpr (C == 3) {
            float luma = luma_of(values);
            Vec<float, 3> chroma;
            UNROLL for (int c = 0; c < 3; c++) {
                chroma[c] = (values[c] - luma) * hue_cos + (values[(c + 2) % 3] - values[(c + 1) % 3]) * hue_sin;
            }
            float drift = luma_of(chroma);
            UNROLL for (int c = 0; c < 3; c++) values[c] = luma + (chroma[c] - drift) * saturation;
        }
        UNROLL for (int c = 0; c < C; c++) {
            values[c] = fminf(fmaxf((how.grey + (values[c] - how.grey) * contrast) * brightness, 0.0f), 255.0f);
        }
    }

    Vec<float, C> pixel(int y, int x, const float* affine, const Rendering& how) const {
        if (erased.holds(y, x)) return {};
        Vec<float, C> values = moved(y, x, how);
        if (how.recolours) recolour(values, how);
        UNROLL for (int c = 0; c < C; c++) values[c] = values[c] * affine[c] + affine[C + c];
        return values;
    }
};

// blockIdx.x is the sample, and the blocks along y share its pixels. The first of them writes its label or its row.
// At most one of `labels`, `rows` and `masks` is given.
template <typename T, int C, typename M>
__global__ void __launch_bounds__(256) render_batch(
    const T* __restrict__ images, const i64* __restrict__ labels, const float* __restrict__ rows,
    const M* __restrict__ masks, const i64* __restrict__ ids, const i64* key, const float* __restrict__ affine,
    const float* __restrict__ quantiles, float* __restrict__ out, i64* out_labels, float* out_rows, Rendering how) {
    int index = blockIdx.x, pixels = how.height * how.width;
    ids += key[1] % how.steps * how.row_length + index;
    Draws draws = {stream_of(key, how.site), i64((how.first_sample + index) % how.whole_batch) * DRAWS};
    Sample<T, C> own, partner;
    own.choose(images, ids[0], draws, how);

    float share = 0;  // the partner's
    bool cuts = false;
    Box pasted = {};
    if (how.mixes && draws(MIX) < how.mix_probability) {
        Draws next = {draws.stream, i64((how.first_sample + index + 1) % how.whole_batch) * DRAWS};
        partner.choose(images, ids[1], next, how);
        cuts = draws(MIX_KIND) < how.cutmix_share;
        share = quantiles[cuts * how.quantiles + draws.whole_below(MIX_SHARE, how.quantiles)];
        if (cuts) {
            pasted = placed({sqrtf(share) * how.height, sqrtf(share) * how.width}, draws, MIX_Y, MIX_X, how);
            share = float(pasted.height * pasted.width) / pixels;
        }
    }

    for (int at = blockIdx.y * blockDim.x + threadIdx.x; at < pixels; at += gridDim.y * blockDim.x) {
        int y = at / how.width, x = at % how.width;
        float weight = cuts ? float(pasted.holds(y, x)) : share;
        Vec<float, C> values = {};
        if (weight < 1) values = own.pixel(y, x, affine, how);
        if (weight > 0) {
            Vec<float, C> other = partner.pixel(y, x, affine, how);
            UNROLL for (int c = 0; c < C; c++) values[c] = values[c] * (1 - weight) + other[c] * weight;
        }
        UNROLL for (int c = 0; c < C; c++) out[(i64(index) * pixels + at) * C + c] = values[c];
        if (masks) {
            out_labels[i64(index) * pixels + at] = weight < 1 ? own.label(masks, y, x, how) : partner.label(masks, y, x, how);
        }
    }

    if (blockIdx.y) return;
    if (labels && out_labels && threadIdx.x == 0) out_labels[index] = labels[ids[0]];
    if (out_rows) {
        auto target = [&](i64 id, int each) { return rows ? rows[id * how.classes + each] : float(each == labels[id]); };
        for (int each = threadIdx.x; each < how.classes; each += blockDim.x) {
            float mixed = target(ids[0], each) * (1 - share) + target(ids[how.mixes], each) * share;
            out_rows[i64(index) * how.classes + each] = mixed;
        }
    }
}
