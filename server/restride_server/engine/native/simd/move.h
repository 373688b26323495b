// Kernels that move or fill one run at a time: for wide elements, and for whatever no transpose fits.
#pragma once

#include "kernels.h"
#include "vector.h"

namespace restride {
namespace {

template <class Write>
RESTRIDE_INLINE void for_each_run(const Strip& strip, const Byte* source, Byte* destination, Write write) {
  const Axis walk = strip.walk;
  for (const Offsets *repeat = strip.repeats, *end = repeat + strip.repeat_count; repeat != end; ++repeat) {
    const Byte* from = source + repeat->source;
    Byte* to = destination + repeat->destination;
    _Pragma("GCC unroll 4")
    for (Index i = 0; i < walk.size; ++i) write(from + i * walk.source_stride, to + i * walk.destination_stride);
  }
}

template <int kBytes>
RESTRIDE_INLINE void copy_exactly(const Byte* from, Byte* to) {
  if constexpr (kBytes <= kLaneBytes) {
    __builtin_memcpy(to, from, kBytes);
  } else {
    using V = Vector<(kBytes < kWidestBytes ? kBytes : kWidestBytes) / kLaneBytes>;
    RESTRIDE_UNROLL
    for (Index i = 0; i < kBytes; i += sizeof(typename V::Type)) V::store(to + i, V::load(from + i));
  }
}

template <int kBytes>
void move_exactly(const Strip& strip, const Byte* source, Byte* destination) {
  for_each_run(strip, source, destination, [](const Byte* from, Byte* to) { copy_exactly<kBytes>(from, to); });
}

// Runs of kBytes to 2 * kBytes, as two moves that overlap.
template <int kBytes>
void move_short(const Strip& strip, const Byte* source, Byte* destination) {
  const Index last = strip.run_bytes - kBytes;
  for_each_run(strip, source, destination, [last](const Byte* from, Byte* to) {
    copy_exactly<kBytes>(from, to);
    copy_exactly<kBytes>(from + last, to + last);
  });
}

void move_long(const Strip& strip, const Byte* source, Byte* destination) {
  constexpr Index kLibraryWinsBytes = 1024;
  const Index run_bytes = strip.run_bytes;
  for_each_run(strip, source, destination, [run_bytes](const Byte* from, Byte* to) {
    if (run_bytes >= kLibraryWinsBytes) {
      __builtin_memcpy(to, from, run_bytes);
    } else {
      for_each_step(run_bytes, kLineBytes, [&](Index i) { copy_exactly<kLineBytes>(from + i, to + i); });
    }
  });
}

// Fills runs of kBytes or more with one element of 1, 2, 4, 8 or 16 bytes, which is the same for a whole walk.
template <int kBytes>
void fill(const Strip& given, const Byte* source, Byte* destination) {
  const Strip strip = given;
  for (Index repeat = 0; repeat < strip.repeat_count; ++repeat) {
    const Byte* element = source + strip.repeats[repeat].source;
    Byte lane[kLaneBytes], pattern[kLineBytes];
    for (Index i = 0; i < kLaneBytes; ++i) lane[i] = element[i & (strip.width_bytes - 1)];
    for (Index i = 0; i < kLineBytes; i += kWidestBytes) Widest::store(pattern + i, Widest::repeat(lane));
    for (Index i = 0; i < strip.walk.size; ++i) {
      Byte* to = destination + strip.repeats[repeat].destination + i * strip.walk.destination_stride;
      if constexpr (kBytes < kLineBytes) {
        copy_exactly<kBytes>(pattern, to);
      } else {
        for (Index at = 0; at < strip.run_bytes - kBytes; at += kBytes) copy_exactly<kBytes>(pattern, to + at);
      }
      copy_exactly<kBytes>(pattern, to + strip.run_bytes - kBytes);
    }
  }
}

// One core reads memory fastest from several streams at once.
constexpr Index kStreams = 8;

void copy_runs(const Runs& given, const Byte* source, Byte* destination) {
  const Runs runs = given;
  Index run = 0;
  for (; run + kStreams <= runs.count; run += kStreams) {
    const Offsets* offsets = runs.offsets + run;
    for_each_step(runs.run_bytes, kLineBytes, [&](Index at) {
      RESTRIDE_UNROLL
      for (Index i = 0; i < kStreams; ++i) {
        copy_exactly<kLineBytes>(source + offsets[i].source + at, destination + offsets[i].destination + at);
      }
    });
  }
  for (; run < runs.count; ++run) {
    const Offsets offsets = runs.offsets[run];
    for_each_step(runs.run_bytes, kLineBytes, [&](Index at) {
      copy_exactly<kLineBytes>(source + offsets.source + at, destination + offsets.destination + at);
    });
  }
}

}  // namespace
}  // namespace restride
