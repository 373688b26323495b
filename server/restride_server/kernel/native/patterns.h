// The byte shuffles that make each line of a run from windows of the source (see walked.h).
#pragma once

#include <optional>
#include <vector>

#include "axes.h"
#include "simd/line_kernels.h"

namespace restride {

// A run of the destination, as pixels.
struct Pixels {
  // For each byte of a pixel, its offset in the source, or nothing if it is zero.
  std::vector<std::optional<Index>> sources;
  Index source_stride;  // From pixel to pixel. Positive.
  Index grain_bytes;    // Lines start only at multiples of this. A power of two that divides a pixel.
};

class Patterns {
 public:
  // Each `part_bytes` of a line have windows of their own. Nothing if they need more than `most_windows`.
  static std::optional<Patterns> of(const Pixels& pixels, Index window_bytes, Index part_bytes, Index most_windows);

  Patterns(Patterns&&) = default;  // They point at each other, so they cannot be copied.

  const LinePattern& at(Index phase_bytes) const { return patterns_[phase_bytes / grain_bytes_]; }
  const std::vector<Index>& window_offsets() const { return window_offsets_; }

  // How far past its first pixel's origin a line's windows end, at most.
  Index reach_bytes() const { return reach_bytes_; }

 private:
  Patterns() = default;

  std::vector<LinePattern> patterns_;
  std::vector<Index> window_offsets_;
  Index grain_bytes_ = 1, reach_bytes_ = 0;
};

}  // namespace restride
