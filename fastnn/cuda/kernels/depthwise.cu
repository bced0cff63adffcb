// Depthwise convolution on channels-last images, with filters (taps, channels).
//
// A thread keeps V channels of a strip of pixels, one below the other. Their windows overlap, so each value that
// it loads and widens serves several taps. What the threads beside it load again comes from the cache.
#include "columns.cuh"
#include "window.cuh"

// Known at compile time, the sizes turn most of the arithmetic on addresses into constants.
template <int HEIGHT, int WIDTH, int OUT_HEIGHT, int OUT_WIDTH, int CHANNELS_> struct Images {
    static constexpr int CHANNELS = CHANNELS_;
    static Sizes sizes() { return {HEIGHT, WIDTH, OUT_HEIGHT, OUT_WIDTH}; }
};

// ROWS pixels, one below the other from `top`, with zeros outside the image. Loads that nothing uses are dropped.
template <typename T, int V, int ROWS> struct Column {
    Packed<T, V> at[ROWS] = {};
    Column(const T* images, int image, int top, int x, int height, int width, int channels) {
        images += ((i64(image) * height + top) * width + x) * channels;
        UNROLL for (int row = 0; row < ROWS; row++) {
            if (u32(x) < width && u32(top + row) < height) at[row] = fetch<V>(images + i64(row) * (width * channels));
        }
    }
};

// The inputs under one column of taps, for a strip of outputs from `top`.
template <typename T, int V, typename Sliding, int STRIP>
struct Under : Column<T, V, (STRIP - 1) * Sliding::Down::STRIDE + Sliding::Down::SPAN> {
    using Down = typename Sliding::Down;
    Under(const T* images, Pixel top, int column, Sizes sizes, int channels)
        : Column<T, V, (STRIP - 1) * Down::STRIDE + Down::SPAN>(
              images, top.image, Down::input(top.y, 0), Sliding::Across::input(top.x, column), sizes.height,
              sizes.width, channels) {}
    Packed<T, V> tap(int output, int row) const { return this->at[output * Down::STRIDE + row * Down::DILATION]; }
};

template <int STRIP> inline Pixel top_of_strip(u32 number, int height, int width) {
    Pixel top(number, (height + STRIP - 1) / STRIP, width);
    top.y *= STRIP;
    return top;
}

template <typename T, int V> inline void multiply_add(Vec<Real<T>, V>& total, Packed<T, V> x, Packed<T, V> y) {
    UNROLL for (int i = 0; i < V; i++) total[i] += x[i] * y[i];
}

template <typename T, int V, typename Sliding, typename Shape, int STRIP>
__global__ void __launch_bounds__(256, 2) filter_channels(
    const T* __restrict__ images, const T* __restrict__ filters, const T* __restrict__ bias, T* __restrict__ result,
    u32 threads) {
    constexpr int ACROSS = Sliding::Across::SIZE, channels = Shape::CHANNELS;
    Sizes sizes = Shape::sizes();
    if (thread_number() >= threads) return;
    u32 number = u32(thread_number()) / (channels / V), channel = u32(thread_number()) % (channels / V) * V;
    Pixel top = top_of_strip<STRIP>(number, sizes.out_height, sizes.out_width);
    Vec<Real<T>, V> totals[STRIP] = {load_or<V>(bias, channel, 0)};
    UNROLL for (int down = 1; down < STRIP; down++) totals[down] = totals[0];
    _Pragma("unroll (ACROSS <= 3 ? ACROSS : 1)") for (int column = 0; column < ACROSS; column++) {
        Under<T, V, Sliding, STRIP> under(images + channel, top, column, sizes, channels);
        UNROLL for (int row = 0; row < Sliding::Down::SIZE; row++) {
            Packed<T, V> weights = fetch<V>(filters + (row * ACROSS + column) * channels + channel);
            UNROLL for (int down = 0; down < STRIP; down++) multiply_add<T, V>(totals[down], under.tap(down, row), weights);
        }
    }
    result += ((i64(top.image) * sizes.out_height + top.y) * sizes.out_width + top.x) * channels + channel;
    UNROLL for (int down = 0; down < STRIP; down++) {
        if (top.y + down < sizes.out_height) store(result + i64(down) * (sizes.out_width * channels), totals[down]);
    }
}

// Here a strip's pixels lie a stride apart, so that the same taps reach them all.
template <typename T, int V, typename Sliding, typename Shape, int STRIP>
__global__ void __launch_bounds__(256, 2) unfilter_channels(
    const T* __restrict__ g, const T* __restrict__ filters, T* __restrict__ result, u32 threads) {
    using Down = typename Sliding::Down;
    using Across = typename Sliding::Across;
    constexpr int ACROSS = Across::OVERLAP, REACH = STRIP * Down::STRIDE, channels = Shape::CHANNELS;
    Sizes sizes = Shape::sizes();
    if (thread_number() >= threads) return;
    u32 number = u32(thread_number()) / (channels / V), channel = u32(thread_number()) % (channels / V) * V;
    Pixel top(number, (sizes.height + REACH - 1) / REACH * Down::STRIDE, sizes.width);
    top.y = top.y / Down::STRIDE * REACH + top.y % Down::STRIDE;
    Vec<Real<T>, V> totals[STRIP] = {};
    _Pragma("unroll (ACROSS <= 3 ? ACROSS : 1)") for (int nth_across = 0; nth_across < ACROSS; nth_across++) {
        int column = Across::tap_over(top.x, nth_across);
        if (column < 0) continue;
        Column<T, V, STRIP + Down::OVERLAP - 1> slopes(
            g + channel, top.image, Down::output_over(top.y, Down::OVERLAP - 1), Across::output_over(top.x, nth_across),
            sizes.out_height, sizes.out_width, channels);
        UNROLL for (int nth = 0; nth < Down::OVERLAP; nth++) {
            int row = Down::tap_over(top.y, nth);
            if (row < 0) continue;
            Packed<T, V> weights = fetch<V>(filters + (row * Across::SIZE + column) * channels + channel);
            UNROLL for (int down = 0; down < STRIP; down++) {
                multiply_add<T, V>(totals[down], slopes.at[down + Down::OVERLAP - 1 - nth], weights);
            }
        }
    }
    result += ((i64(top.image) * sizes.height + top.y) * sizes.width + top.x) * channels + channel;
    UNROLL for (int down = 0; down < STRIP; down++) {
        int below = down * Down::STRIDE;
        if (top.y + below < sizes.height) store(result + i64(below) * (sizes.width * channels), totals[down]);
    }
}

// Each block sums its share of the strips for COLUMNS columns of taps; blockIdx.z says which.
template <typename T, int V, typename Sliding, typename Shape, int STRIP, int COLUMNS>
__global__ void __launch_bounds__(256, 3) correlate_channels(
    const T* __restrict__ g, const T* __restrict__ images, Real<T>* __restrict__ parts, i64 strips) {
    constexpr int ROWS = Sliding::Down::SIZE, channels = Shape::CHANNELS;
    Sizes sizes = Shape::sizes();
    int first_tap = COLUMNS == Sliding::Across::SIZE ? 0 : blockIdx.z * COLUMNS;
    i64 channel = first_column<V>();
    Vec<Real<T>, V> sums[ROWS][COLUMNS] = {};
    for_each_row(channel < channels ? strips : 0, [&](i64 number) {
        Pixel top = top_of_strip<STRIP>(number, sizes.out_height, sizes.out_width);
        Column<T, V, STRIP> slopes(g + channel, top.image, top.y, top.x, sizes.out_height, sizes.out_width, channels);
        UNROLL for (int column = 0; column < COLUMNS; column++) {
            Under<T, V, Sliding, STRIP> under(images + channel, top, first_tap + column, sizes, channels);
            UNROLL for (int i = 0; i < ROWS * STRIP; i++) {
                multiply_add<T, V>(sums[i % ROWS][column], slopes.at[i / ROWS], under.tap(i / ROWS, i % ROWS));
            }
        }
    });
    UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) {
        int tap = i / COLUMNS * Sliding::Across::SIZE + first_tap + i % COLUMNS;
        Real<T>* to = parts + (i64(blockIdx.y) * Sliding::TAPS + tap) * channels + channel;
        store_block_sums(to, sums[i / COLUMNS][i % COLUMNS], channel < channels);
    }
}
