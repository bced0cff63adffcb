// RGB crops of many sizes, resized to one with Pillow's filters.
//
// A thread makes one pixel, and repeats its neighbours' sums along rows. Their loads meet in L1, and no
// image of in-between size is stored.
#include "common.cuh"

// The source pixels that one pixel of the result averages, along one axis. Shrinking widens the filter.
template <bool CUBIC> struct Taps {
    int first, end;
    float centre, inverse_width, total = 0;

    Taps(int place, int source_size, int size) {
        float scale = float(source_size) / size, width = fmaxf(scale, 1.0f), reach = width * (CUBIC ? 2 : 1);
        centre = (place + 0.5f) * scale, inverse_width = 1 / width;
        first = max(int(centre - reach + 0.5f), 0), end = min(int(centre + reach + 0.5f), source_size);
        for (int at = first; at < end; at++) total += weight(at);
    }

    // A triangle, or Keys's cubic with a = -0.5.
    float weight(int at) const {
        float x = fabsf((at + 0.5f - centre) * inverse_width);
        if constexpr (!CUBIC) return fmaxf(1 - x, 0.0f);
        return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : x < 2 ? ((2.5f - 0.5f * x) * x - 4) * x + 2 : 0;
    }
};

// blockIdx.y is the crop.
template <bool CUBIC>
__global__ void __launch_bounds__(256) resize_crops(
    const u8* __restrict__ packed, const i64* __restrict__ crops, u8* __restrict__ out, int height, int width) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= height * width) return;
    const i64* crop = crops + 4 * blockIdx.y;  // first byte, height, width, pitch
    int crop_height = crop[1], crop_width = crop[2];
    Taps<CUBIC> rows(at / width, crop_height, height), columns(at % width, crop_width, width);
    Vec<float, 3> sum = {};
    for (int y = rows.first; y < rows.end; y++) {
        const u8* line = packed + crop[0] + y * crop[3];
        Vec<float, 3> along = {};
        for (int x = columns.first; x < columns.end; x++) {
            float weight = columns.weight(x);
            UNROLL for (int c = 0; c < 3; c++) along[c] += weight * line[x * 3 + c];
        }
        float weight = rows.weight(y);
        UNROLL for (int c = 0; c < 3; c++) sum[c] += weight * along[c];
    }
    u8* result = out + (i64(blockIdx.y) * height * width + at) * 3;
    float scale = 1 / (rows.total * columns.total);
    UNROLL for (int c = 0; c < 3; c++) result[c] = u8(fminf(fmaxf(sum[c] * scale + 0.5f, 0.0f), 255.0f));
}
