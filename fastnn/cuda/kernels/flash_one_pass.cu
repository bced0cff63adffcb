// Flash attention's backward pass in five GEMMs, for Hopper, where the gradient of all a head's queries fits in one
// warpgroup's registers: up to four tiles of them, at most 64 wide.
//
// Blocks are persistent, and have a head at a time. Two warpgroups share out its keys, and run the keys' pass of
// `flash_attention.cu`. They hand each tile of slopes to a third, which sums the queries' gradient. That takes the two by
// turns, so its sums have one order.
#include "flash_backward.cuh"

constexpr int KEY_GROUPS = 2, HEAD_ENDS = -1;

// Of slopes: their tile of queries, and where their keys are.
struct Message { int tile; u32 keys; };

template <typename T, typename Form, int TILES> struct OnePass {
    using Engine = Hopper<128 * (KEY_GROUPS + 1)>;
    using Pair = ::Pair<T, Form>;
    using Slopes = Rows<T, SIDE>;
    static constexpr int CHUNKS = 2 * TILES;  // of 32 queries

    const Params& params;
    u32 shared = aligned_shared();
    int group = __shfl_sync(0xffffffffu, threadIdx.x / 128, 0), self = threadIdx.x % 128;

    // The queries' side has two places, for this head and the next, and so has each warpgroup for its keys.
    Pair queries(u32 nth, int tile) const { return Pair(shared + (nth % 2 * TILES + tile) * Pair::BYTES); }
    Pair keys(int of, u32 nth) const { return queries(0, 2 * TILES + 2 * of + nth % 2); }
    Slopes slopes(int of) const { return {keys(KEY_GROUPS, 0).a.start + of * Slopes::BYTES}; }
    u32 notes(u32 nth, int tile) const { return slopes(KEY_GROUPS).start + (nth % 2 * TILES + tile) * u32(sizeof(Notes)); }
    Barrier barrier(int number) const { return {notes(1, TILES) + 8 * number}; }
    Barrier queries_landed(u32 nth) const { return barrier(nth % 2); }
    Barrier keys_landed(u32 nth) const { return barrier(2 + 2 * group + nth % 2); }
    Barrier offered(int of) const { return barrier(6 + of); }
    Barrier taken(int of) const { return barrier(8 + of); }
    Message& message(int of) const { return shared_at<Message>(barrier(10 + of).address); }

    explicit OnePass(const Params& params) : params(params) {
        if (threadIdx.x == 0) {
            // One thread orders loads. Notes, slopes and their reads are done once four warps arrive.
            for (int number = 0; number < 10; number++) barrier(number).init(number < 2 ? 1 + 4 : number < 6 ? 1 : 4);
            publish_shared();
        }
        __syncthreads();
    }

    // A block's heads are numbered from 0.
    bool has(u32 nth) const { return blockIdx.x + nth * gridDim.x < params.samples * params.heads; }
    Place place(u32 nth, int tile) const {
        u32 head = blockIdx.x + nth * gridDim.x;
        return {int(head / params.heads), int(head % params.heads), tile};
    }

    void arrive_as_warp(Barrier at) const {
        __syncwarp();
        if (lane() == 0) at.arrive();
    }

    // Back and forth, so that under a causal mask each warpgroup gets a long row of tiles for each short one.
    int key_tile(int round) const { return KEY_GROUPS * round + (group ^ round % 2); }

    void load_keys(u32 count, u32 nth, int round) const {
        if (self || !has(nth)) return;
        const Place at = place(nth, key_tile(round));
        wait_until_stores_have_read();
        keys_landed(count).arrive_expecting(Pair::BYTES);
        keys(group, count).fill(typename Engine::Copier{keys_landed(count)}, params.k, params.v, at.sample, at.head, at.own);
    }

    // Past the last key a slope may be infinite, and the zeros that TMA gives there would not cancel it.
    template <int COUNT> Slices<COUNT> within_length(Slices<COUNT> slices, int tile) const {
        UNROLL for (int i = 0; i < 4 * COUNT; i++) {
            if (SIDE * tile + row_in_square(2 * i) >= params.sight.own_length) slices[i / 4][i % 4] = 0;
        }
        return slices;
    }

    // Bit 4 × b + t is bit b of the state of the queries' tile t.
    u32 states_of(Place keys) const {
        keys.theirs = min(lane() % 4, TILES - 1);
        return __ballot_sync(0xffffffffu, lane() % 4 < TILES && params.sight.state_of<Form>(keys) >> lane() / 4 & 1);
    }

    void sum_for_keys() const {
        const u64 noise = stream_for<Form>(params.dropout);
        u32 count = 0, offers = 0;
        auto await_taken = [&] { taken(group).wait(~offers % 2); };
        auto offer = [&](Message what) {
            if (self == 0) message(group) = what;
            arrive_as_warp(offered(group)), offers++;
        };
        load_keys(0, 0, 0);
        for (u32 nth = 0; has(nth); nth++) {
            queries_landed(nth).wait(nth / 2 % 2);
            for (int round = 0; key_tile(round) < params.sight.own_tiles(); round++, count++) {
                const Place at = place(nth, key_tile(round));
                const Pair own = keys(group, count);
                const u32 states = states_of(at);
                RowSums<Form::WIDTH> grad_k;
                RowSums<Form::VALUE_WIDTH> grad_v;
                grad_k.pin_all(), grad_v.pin_all();
                keys_landed(count).wait(count / 2 % 2);
                _Pragma("unroll 1") for (int tile = 0; tile < TILES; tile++) {
                    const u32 bits = states >> tile, state = (bits & SEEN) | (bits >> 3 & MASKED) | (bits >> 6 & CUT);
                    if (state & SEEN) {
                        const Turn turn{{at.sample, at.head, at.own, tile}, state};
                        add_to_keys(grad_k, grad_v, noise, turn, own, nth, await_taken);
                        offer({tile, own.a.start});
                    }
                    // After the second turn, TMA has long read the last gradients out of the other place.
                    bool is_last = key_tile(round + 1) >= params.sight.own_tiles();
                    if (tile == (TILES > 1)) load_keys(count + 1, nth + is_last, is_last ? 0 : round + 1);
                }
                Engine::template wait<0>();
                grad_k.pin_all(), grad_k.scale_rows(filled<2>(params.scale));
                grad_v.pin_all(), grad_v.scale_rows(filled<2>(scale_for<Form>(params.dropout)));
                own.b.put(grad_v);
                await_taken();  // the last reader of these keys
                own.a.put(grad_k), publish_shared(), Engine::sync_group();
                Engine::send(own.a, params.grad_a, at.sample, at.head, at.own);
                Engine::send(own.b, params.grad_b, at.sample, at.head, at.own);
            }
            offer({HEAD_ENDS});
        }
    }

    // Starts one turn's sums, and leaves its slopes for the third warpgroup once `await_room()` returns.
    template <typename Await>
    void add_to_keys(RowSums<Form::WIDTH>& grad_k, RowSums<Form::VALUE_WIDTH>& grad_v, u64 noise, Turn turn, Pair own, u32 nth,
                     Await await_room) const {
        const Pair theirs = queries(nth, turn.at.theirs);
        const ColumnNotes noted{shared_at<Notes>(notes(nth, turn.at.theirs))};
        Engine::template wait<0>();
        with_scores<Form>(params.sight, turn.at.theirs, [&](auto weights) {
            decltype(weights) found;
            recompute<T, Form, true>(weights, found, params, noise, turn, own, theirs, noted, [] {});
            const auto rounded = sliced<T>(found);
            Engine::start_adding(grad_v, sliced<T>(weights), theirs.b);
            Engine::start_adding(grad_k, rounded, theirs.a);
            await_room();
            slopes(group).put(within_length(rounded, turn.at.own)), publish_shared();
        });
    }

    void load_queries(u32 nth, const float* logsumexp) const {
        if (!has(nth)) return;
        const Place at = place(nth, 0);
        const int length = params.sight.their_length;
        for (int query = self / 4; query < length; query += 32) {
            prefetch(params.result.heads.row<T>(at.sample, at.head, query) + min(self % 4 * 16, Form::VALUE_WIDTH - 8));
            prefetch(logsumexp + (i64(at.sample) * params.heads + at.head) * length + query);
        }
        if (self) return;
        wait_until_stores_have_read();
        queries_landed(nth).arrive_expecting(TILES * Pair::BYTES);
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            queries(nth, tile).fill(typename Engine::Copier{queries_landed(nth)}, params.q, params.g, at.sample, at.head, tile);
        }
    }

    // Works out the notes on 32 queries, with `meanwhile()` run while their loads are on the way.
    template <typename Meanwhile>
    void take_notes(u32 nth, Place at, int chunk, const float* logsumexp, Meanwhile meanwhile) const {
        const int query = 32 * chunk + self / 4;
        const Note<T, Form> note(params, logsumexp, at, query, params.sight.their_length);
        meanwhile();
        Notes& to = shared_at<Notes>(notes(nth, query / SIDE));
        to.offset[query % SIDE] = note.offset(), to.g_dot_result[query % SIDE] = note.g_dot_result();
        if constexpr (Form::MASK == BIAS) to.remainder[query % SIDE] = note.remainder;
        if (chunk == CHUNKS - 1) arrive_as_warp(queries_landed(nth));
    }

    void sum_for_queries(const Operand& to, const float* logsumexp) const {
        u32 parities = 0;  // a bit for each warpgroup
        _Pragma("unroll 1") for (u32 nth = 0; nth < 2; nth++) load_queries(nth, logsumexp);
        _Pragma("unroll 4") for (int chunk = 0; chunk < CHUNKS; chunk++) take_notes(0, place(0, 0), chunk, logsumexp, [] {});
        for (u32 nth = 0; has(nth); nth++) {
            RowSums<Form::WIDTH> sums[TILES];
            u32 of = 0, working = 3;  // whose turn it is, and a bit for each that has not ended the head
            auto take_slopes = [&] {
                if (!working) return;
                offered(of).wait(parities >> of & 1), parities ^= 1 << of;
                const int wanted = __shfl_sync(0xffffffffu, message(of).tile, 0);
                const u32 keys = __shfl_sync(0xffffffffu, message(of).keys, 0);
                UNROLL for (int tile = 0; tile < TILES; tile++) {
                    if (tile == wanted) add_transposed(sums[tile].squares[0], slopes(of), keys);
                }
                if (wanted == HEAD_ENDS) working ^= 1 << of;
                arrive_as_warp(taken(of));
                if (working >> (of ^ 1) & 1) of ^= 1;
            };
            // The next head's notes are taken on the way, so that the keys' warpgroups wait for nothing between heads.
            const Place next = place(nth + 1, 0);
            _Pragma("unroll 1") for (int chunk = 0; has(nth + 1) && chunk < CHUNKS; chunk++) {
                take_notes(nth + 1, next, chunk, logsumexp, take_slopes);
            }
            while (working) take_slopes();
            const Place at = place(nth, 0);
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                sums[tile].scale_rows(filled<2>(params.scale)), queries(nth, tile).a.put(sums[tile]);
            }
            publish_shared(), Engine::sync_group();
            UNROLL for (int tile = 0; tile < TILES; tile++) Engine::send(queries(nth, tile).a, to, at.sample, at.head, tile);
            load_queries(nth + 2, logsumexp);
        }
    }

    // sums += slopesᵀ × keys
    static void add_transposed(Square& sums, Slopes slopes, u32 keys) {
        pin(sums), wgmma_fence();
        UNROLL for (int offset = 0; offset < BOX_BYTES; offset += 16 * 128) {
            multiply<T, true, true>(sums, advanced(operand_at(slopes.start), offset), advanced(operand_at(keys), offset), true);
        }
        wgmma_commit(), wgmma_wait<0>(), pin(sums);
    }
};

// `params` are those of the keys' pass. There are TILES of queries, and at least two of keys.
template <typename T, typename Form, int TILES>
__global__ void __launch_bounds__(128 * 3, 1) flash_one_pass(
    const __grid_constant__ Params params, const __grid_constant__ Operand grad_q, const float* logsumexp) {
    const OnePass<T, Form, TILES> pass(params);
    if (pass.group < KEY_GROUPS) pass.sum_for_keys();
    else pass.sum_for_queries(grad_q, logsumexp);
    wait_until_stores_have_read();
}
