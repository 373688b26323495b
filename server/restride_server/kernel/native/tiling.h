// Cuts a copy into blocks that suit the caches, and decides which kind of store writes them.
//
// A permutation is contiguous along different axes in the source and in the destination, so no order of single
// elements is sequential on both sides. Memory is fast only for long contiguous runs, and vector shuffles only for
// data in the first-level cache. As in a matrix multiplication, two levels of blocking meet the two needs. A tile is
// the unit of memory traffic: it fits the second-level cache, and is shaped so that its runs are long on both sides.
// A microtile is the part of a tile that one call of a microkernel writes, and fits the first-level cache. Both are
// grown from one element, along the axes with the shortest strides on one side and then on the other.
//
// Example: transposing a 1024 x 1024 matrix of float32, with 1 MiB of second-level cache.
//
//   step                                     rows x columns   source runs   destination runs
//   one line of the source                        1 x 16            64 B                4 B
//   two lines of the destination                 32 x 16            64 B              128 B
//   8 KiB in all: the microtile                  32 x 64           256 B              128 B
//   the cheapest box of 128 KiB: the tile       256 x 128          512 B            1,024 B
//
// The microtile's 32 rows are 4 KiB apart, so they fall into one set of the first-level cache, which holds only 8
// lines. They are therefore copied to a packing buffer first, unless the microkernel reads each line at one go.
#pragma once

#include "axes.h"
#include "machine.h"

namespace restride {

// The tile and the microtile are boxes: the copy's axes with smaller sizes. Where a box does not divide an axis, the
// last one overlaps its neighbour, so that every box has the same shape.
struct Tiling {
  Axes tile;
  Axes microtile;
  bool packs = false;  // The rows of a microtile would evict each other, which the packing buffer prevents.
  bool prefetches = false;
  bool is_nontemporal = false;  // The destination is written with non-temporal stores.
};

// `axes` is simplified.
Tiling choose_tiling(const Axes& axes, const Machine& machine);

// The same for a cast, whose axis 0 is as wide as the target. Only the sizes of the resulting boxes are meant to be
// used.
Tiling choose_cast_tiling(Axes axes, Index source_width_bytes, Index most_microtile_elements, const Machine& machine);

// The length of the contiguous runs that one side of a box consists of.
Index run_bytes_of(const Axes& box, Index Axis::*stride);

}  // namespace restride
