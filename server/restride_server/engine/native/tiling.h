// Decides how a copy is cut, and which way its bytes travel. docs/executor.md gives the reasons.
#pragma once

#include "axes.h"

namespace restride {

// How the destination is written.
enum class Writing {
  kDirect,      // By the kernel.
  kStaged,      // From a staging buffer, because the strip's runs would evict each other.
  kStreamed,    // From a staging buffer, past the cache.
  kLongStream,  // By the kernel, past the cache.
};

// A tile is what is read at a time, and a strip is the part of it that is written at a time. Both are boxes: the
// copy's axes with smaller sizes. Where a box does not divide an axis, the last one overlaps its neighbour, so that
// every box has the same shape.
struct Tiling {
  Axes tile;
  Axes strip;
  bool gathers = false;  // Each tile is first copied to a buffer, from which its strips are read.
  bool prefetches = false;
  Writing writing = Writing::kDirect;
};

// `axes` is simplified.
Tiling choose_tiling(const Axes& axes);

// The length of the contiguous runs that one side of a box consists of.
Index run_bytes_of(const Axes& box, Index Axis::*stride);

}  // namespace restride
