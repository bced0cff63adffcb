// Which scores flash attention may use: by whole tiles, so that it can skip them, and then one by one.
//
// A block has its "own" positions and streams "their" positions past them. Its own are queries, or else keys.
#pragma once
#include "flash_tiles.cuh"

enum MaskKind { NO_MASK, BOOLEAN_MASK, BIAS };

// What a tile of scores is like.
enum : u32 {
    SEEN = 1,    // some may count
    MASKED = 2,  // the mask or bias changes some
    CUT = 4,     // the band, the sequence's end or a document's end crosses it
};

// A tile of a mask, in the order of a `Square`: a bit for each of a thread's scores, or a bias for each.
struct MaskTile { u32 bits[128]; };
template <typename T> struct BiasTile { Packed<T, 8> runs[4][128]; };

struct DocumentTile { i64 lowest, highest, ids[SIDE]; };

// A tile of scores. `head` is the queries'.
struct Place { int sample, head, own, theirs; };

struct Sight {
    int own_length, their_length;
    int before, after;  // own position i sees theirs from i − before to i + after
    const u8* states;   // for each tile of the mask
    const void* mask;
    int sample_stride, head_stride, own_stride, their_stride;  // in tiles
    const DocumentTile* documents;
    int documents_stride;

    int own_tiles() const { return (own_length + SIDE - 1) / SIDE; }
    int first_seen_by(int own_tile) const { return max(SIDE * own_tile - before, 0) / SIDE; }
    int last_seen_by(int own_tile) const { return min(SIDE * own_tile + SIDE - 1 + after, their_length - 1) / SIDE; }

    // A block's last warpgroup may lie past the end. It repeats the last tile, and stores nothing.
    int own_tile(Place at) const { return min(at.own, own_tiles() - 1); }
    i64 mask_tile(Place at) const {
        return i64(at.sample) * sample_stride + at.head * head_stride + own_tile(at) * own_stride +
               at.theirs * their_stride;
    }
    const DocumentTile& own_documents(Place at) const { return documents[at.sample * documents_stride + own_tile(at)]; }
    const DocumentTile& their_documents(Place at) const { return documents[at.sample * documents_stride + at.theirs]; }

    template <typename Form> u32 state_of(Place at) const {
        int ahead = SIDE * (at.theirs - at.own);
        bool seen = ahead - SIDE < after && -ahead - SIDE < before;
        bool cut = ahead + SIDE - 1 > after || SIDE - 1 - ahead > before || SIDE * (at.theirs + 1) > their_length;
        if constexpr (Form::DOCUMENTS) {
            const DocumentTile &own = own_documents(at), &theirs = their_documents(at);
            seen &= own.lowest <= theirs.highest && theirs.lowest <= own.highest;
            cut |= own.lowest != theirs.highest || theirs.lowest != own.highest;
        }
        u32 state = Form::MASK == NO_MASK ? SEEN : states[mask_tile(at)];
        return (seen ? state : state & ~SEEN) | cut * CUT;
    }
};

// A thread's share of one tile of the mask. It is read while the scores are computed.
template <typename T, typename Form> struct Cover {
    const Sight& sight;
    Place at;
    u32 state, bits = ~0u;
    Packed<T, 8> bias[4] = {};

    Cover(const Sight& sight, Place at, u32 state) : sight(sight), at(at), state(state) {
        if (Form::MASK == NO_MASK || !(state & MASKED)) return;
        if constexpr (Form::MASK == BIAS) {
            const BiasTile<T>& tile = static_cast<const BiasTile<T>*>(sight.mask)[sight.mask_tile(at)];
            UNROLL for (int i = 0; i < 4; i++) bias[i] = tile.runs[i][threadIdx.x % 128];
        } else {
            bits = static_cast<const MaskTile*>(sight.mask)[sight.mask_tile(at)].bits[threadIdx.x % 128];
        }
    }

    // Hidden scores become −∞. Only scores with a bias are scaled here: the others, on their way into the exponential.
    template <int COUNT> void apply(Vec<float, COUNT>& scores, float scale) const {
        if constexpr (Form::MASK == BIAS) {
            UNROLL for (int i = 0; i < COUNT; i++) scores[i] = fma(scores[i], scale, bias[i / 8][i % 8]);
        }
        if (Form::MASK == BOOLEAN_MASK && state & MASKED) hide(scores, [&](int i) { return !(bits >> i & 1); });
        if (!(state & CUT)) return;
        int first[2], last[2];  // each row's limits, counted from the thread's first column
        int origin = SIDE * at.theirs + column_of(0);
        UNROLL for (int row = 0; row < 2; row++) {
            int own = SIDE * at.own + row_in_square(2 * row);
            first[row] = own - sight.before - origin, last[row] = min(own + sight.after, sight.their_length - 1) - origin;
        }
        hide(scores, [&](int i) { return past_first(i) < first[which_row(i)] || past_first(i) > last[which_row(i)]; });
        if constexpr (Form::DOCUMENTS) {
            const i64 *own = sight.own_documents(at).ids, *theirs = sight.their_documents(at).ids;
            hide(scores, [&](int i) { return own[row_in_square(i)] != theirs[column_of(i)]; });
        }
    }

    template <int COUNT, typename Test> static void hide(Vec<float, COUNT>& scores, Test is_hidden) {
        UNROLL for (int i = 0; i < COUNT; i++) scores[i] = is_hidden(i) ? -infinity<float>() : scores[i];
    }
};

// A step of a block's loop. `state` is for the thread's own warpgroup, and is 0 after the last step.
struct Turn {
    Place at;
    u32 state;
};

// The tiles that any of a block's warpgroups sees, for a run of heads. A warp's lanes look at 32 tiles at once.
template <typename Form> struct Walk {
    const Sight& sight;
    Place at;  // of lane 0's tile
    int group, end_head, first, last;
    u32 pending = 0, masked = 0, cut = 0;  // a bit for each lane

    Walk(const Sight& sight, Place own, int heads)
        : sight(sight), at(own), group(own.own % Form::GROUPS), end_head(own.head + heads) {
        first = sight.first_seen_by(own.own - group), last = sight.last_seen_by(own.own - group + Form::GROUPS - 1);
        at.theirs = first - 32;
    }

    Turn next() {
        while (!pending) {
            if ((at.theirs += 32) > last) at.theirs = first, at.head++;
            if (at.head >= end_head) return {at, 0};
            look();
        }
        int nth = __ffs(pending) - 1;
        pending &= pending - 1;
        return {{at.sample, at.head, at.own, at.theirs + nth},
                SEEN | (masked >> nth & 1) * MASKED | (cut >> nth & 1) * CUT};
    }

    void look() {
        u32 all = 0, own = 0;
        int theirs = at.theirs + lane();
        UNROLL for (int each = 0; each < Form::GROUPS; each++) {
            u32 state = sight.template state_of<Form>({at.sample, at.head, at.own - group + each, min(theirs, last)});
            all |= state;
            if (each == group) own = state;
        }
        pending = __ballot_sync(0xffffffffu, theirs <= last && all & SEEN);
        masked = __ballot_sync(0xffffffffu, own & MASKED), cut = __ballot_sync(0xffffffffu, own & CUT);
    }
};
