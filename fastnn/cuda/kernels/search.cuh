#pragma once
#include "common.cuh"

// Binary search: the first place from `start` to `end` at which `holds(place)` is false, or `end`.
template <typename Holds> inline i64 partition_point(i64 start, i64 end, Holds holds) {
    while (start < end) {
        i64 middle = (start + end) / 2;
        if (holds(middle)) start = middle + 1;
        else end = middle;
    }
    return start;
}
