// Masks and document numbers, put into the tiles that flash attention reads: see flash_masks.cuh.
#include "flash_masks.cuh"

// Rows are own positions, and a block has one tile. Past an edge the last value repeats, which also spreads an axis of size 1.
template <typename T> __global__ void __launch_bounds__(128) pack_mask(MaskView view, void* tiles, u8* states) {
    u32 across = (view.sizes[3] + SIDE - 1) / SIDE, down = (view.sizes[2] + SIDE - 1) / SIDE;
    u32 matrix = blockIdx.x / (across * down);
    int first_row = blockIdx.x / across % down * SIDE, first_column = blockIdx.x % across * SIDE;
    const T* mask = view.matrix<T>(matrix / view.sizes[1], matrix % view.sizes[1]);
    Square values;
    UNROLL for (int i = 0; i < 32; i++) {
        int row = min(first_row + row_in_square(i), view.sizes[2] - 1);
        int column = min(first_column + column_of(i), view.sizes[3] - 1);
        values[i] = widen(mask[row * view.strides[2] + column * view.strides[3]]);
    }
    bool seen = false, masked = false;
    if constexpr (same_type<T, bool>) {
        u32 bits = 0;
        UNROLL for (int i = 0; i < 32; i++) bits |= u32(values[i] != 0) << i;
        static_cast<MaskTile*>(tiles)[blockIdx.x].bits[threadIdx.x] = bits;
        seen = bits, masked = ~bits;
    } else {
        UNROLL for (int run = 0; run < 4; run++) {
            Vec<float, 8> part;
            UNROLL for (int i = 0; i < 8; i++) part[i] = values[8 * run + i];
            Packed<T, 8> packed;
            packed.set(part);
            static_cast<BiasTile<T>*>(tiles)[blockIdx.x].runs[run][threadIdx.x] = packed;
        }
        UNROLL for (int i = 0; i < 32; i++) seen |= values[i] != -infinity<float>(), masked |= values[i] != 0;
    }
    __shared__ u32 of_warp[4];
    u32 state = (__ballot_sync(0xffffffffu, seen) ? SEEN : 0) | (__ballot_sync(0xffffffffu, masked) ? MASKED : 0);
    if (lane() == 0) of_warp[threadIdx.x / 32] = state;
    __syncthreads();
    if (threadIdx.x == 0) states[blockIdx.x] = of_warp[0] | of_warp[1] | of_warp[2] | of_warp[3];
}

// A warp for each tile.
__global__ void __launch_bounds__(32) pack_documents(const i64* ids, void* tiles, int length) {
    u32 across = (length + SIDE - 1) / SIDE;
    DocumentTile& tile = static_cast<DocumentTile*>(tiles)[blockIdx.x];
    auto id_at = [&](int nth) {
        return ids[i64(blockIdx.x / across) * length + min(int(blockIdx.x % across) * SIDE + nth, length - 1)];
    };
    i64 a = tile.ids[lane()] = id_at(lane()), b = tile.ids[32 + lane()] = id_at(32 + lane());
    i64 lowest = min(a, b), highest = max(a, b);
    UNROLL for (int distance = 16; distance; distance /= 2) {
        lowest = min(lowest, __shfl_xor_sync(0xffffffffu, lowest, distance));
        highest = max(highest, __shfl_xor_sync(0xffffffffu, highest, distance));
    }
    if (lane() == 0) tile.lowest = lowest, tile.highest = highest;
}
