// One copy, compiled: loops over tiles, and the tables that take a tile through its kernel.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "strip.h"
#include "tiling.h"

namespace restride {

using CancelFlag = std::atomic<bool>;

// The buffers that a tile passes through. Each thread has one.
struct Workspace {
  static constexpr Index kGatheredBytes = 512 << 10;
  static constexpr Index kStagedBytes = 64 << 10;

  // The calling thread's, made on first use. Throws std::bad_alloc.
  static Workspace& of_this_thread();

  alignas(kLineBytes) Byte gathered[kGatheredBytes];
  alignas(kLineBytes) Byte staged[2 * kStagedBytes];
  Unwritten unwritten;
};

class Schedule {
 public:
  // `axes` is simplified.
  Schedule(const Axes& axes, const Kernels& kernels);

  Index tile_count() const { return tile_count_; }
  Index tile_bytes() const { return tile_bytes_; }

  // Copies the tiles from `first` up to `last`, or fewer once `cancel` is set. Threads may run any tiles at once.
  void run(const Byte* source, Byte* destination, Index first, Index last, Workspace& workspace,
           const CancelFlag& cancel) const;

  // The positions of a box along one axis of a larger one.
  struct Loop {
    Index count;
    Offsets step;
    Offsets last;  // Of the last position, which may overlap the one before.
  };

 private:
  struct PlacedStrip {
    Offsets offsets;  // From the tile's origin; in the gathered buffer, if there is one.
    Index first_slot;
  };

  void place_strips(const Axes& whole, const Axes& tile, const Axes& strip);

  const Kernels& kernels_;
  std::vector<Loop> tile_loops_;  // Innermost first.
  Index tile_count_ = 1, tile_bytes_;

  std::vector<Index> prefetched_lines_;
  Index prefetched_count_ = 0;
  std::vector<Offsets> gathered_runs_;
  Index gathered_run_bytes_ = 0;

  std::vector<PlacedStrip> strips_;
  std::optional<StripKernel> kernel_;

  Writing writing_;
  std::vector<Offsets> staged_runs_;
  Index staged_bytes_ = 0, staged_run_bytes_ = 0, slot_count_ = 0;
};

}  // namespace restride
