// Kernels that do no model work: they set the position, and take and deliver clock stamps.
#pragma once

#include "common.cuh"

// The position travels as a launch argument, so a step copies nothing for it.
DEVICE void begin_run(const BeginArgs &a, const Frame &frame) {
    control_of(frame)->position = a.position;
    control_of(frame)->first_stamp = a.first_stamp;
}

// A copy writes no stamps, so these run beside it.
DEVICE void stamp(const BeginArgs &, const Frame &frame) {
    stamps_of(frame)[control_of(frame)->first_stamp + frame.end_stamp] = clock_ns();
}

DEVICE void export_stamps(const ExportArgs &a, const Frame &frame) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < a.count) ((u64 *)a.host)[at] = stamps_of(frame)[at];
}

// Writes the time at which the clock ticks, for a host that is watching, and then the tick's length.
DEVICE void export_clock(const ExportArgs &a, const Frame &) {
    u64 before = clock_ns(), tick = before, next;
    while (tick == before) tick = clock_ns();
    ((volatile u64 *)a.host)[0] = tick;
    for (tick = next = clock_ns(); next == tick;) next = clock_ns();
    ((volatile u64 *)a.host)[1] = next - tick;
}
