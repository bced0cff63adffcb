// One step of a recurrent layer, after that step's GEMM. A thread has one unit of one sample.
#include "cells.cuh"

inline Spot own_spot(const Sequence& sequence) {
    int nth = thread_number();
    return {nth / sequence.width, nth % sequence.width, sequence.batch, sequence.width};
}

// `own` is the hidden state times the weight.
template <typename T, typename Cell> __global__ void advance_cells(Sequence sequence, const T* own, int step) {
    ForwardUnit<T, Cell> unit{own_spot(sequence)};
    if (!unit.spot.exists()) return;
    unit.begin_at(sequence, step), unit.read(sequence, step);
    unit.take(widened(unit.spot.template read<T, Cell::GATES>(own, 0)));
    unit.write(sequence, step);
}

// `through_weight` is the next step's gates' gradient times the weight.
template <typename T, typename Cell> __global__ void retreat_cells(Sequence sequence, const T* through_weight, int step) {
    BackwardUnit<T, Cell> unit{own_spot(sequence)};
    if (!unit.spot.exists()) return;
    unit.resume(sequence), unit.read(sequence, step);
    unit.take(widen(unit.spot.template in<T>(through_weight, 0)));
    unit.write(sequence, step), unit.leave(sequence);
}
