// The template of every generated kernel. A part that a kernel has no use for stays empty.
#include "fused.cuh"

${functions}
__global__ void __launch_bounds__(${bounds}) fused(${parameters}) {
    using Index = ${index};
    using Offset = ${offset};  // an index, which may have wrapped round below zero
    const Tile<Index, ${tile}> tile(rows, parts);
    const Index outer = tile.outer;
    // The running results of the columns, and what is the same in every row.
${totals}
${constants}
    struct Inputs {
${inputs}
    };
    tile.for_rows<${walk}>(
        [&](Index row) {
            Inputs in;
${loads}
            return in;
        },
        [&](Index row, bool live, Inputs& in) {
${passes}
        });
    // The columns' results: this block's share of them or, once they are whole, what follows from them.
${results}
}
