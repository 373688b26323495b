// The buffers that a tile passes through. Each thread has one.
#pragma once

#include "simd/kernels.h"

namespace restride {

struct Workspace {
  static constexpr Index kPackingBytes = 64 << 10;
  static constexpr Index kStagingBytes = 64 << 10;
  static constexpr Index kCastElements = kPackingBytes / sizeof(double);
  static constexpr Index kBandRows = 4096, kBandColumns = 4096;
  static constexpr Index kStripColumns = 256, kStripBytes = 240 << 10;  // Enough for that many, of any width.

  // The calling thread's, made on first use. Throws std::bad_alloc.
  static Workspace& of_this_thread();

  alignas(kLineBytes) Byte packed[kPackingBytes];
  alignas(kLineBytes) Byte staged[2 * kStagingBytes];
  alignas(kLineBytes) Byte gathered[kCastElements * sizeof(double)];
  alignas(kLineBytes) float scales[kCastElements], shifts[kCastElements];
  Index band_rows[2][kBandRows], band_columns[kBandColumns];
  alignas(kLineBytes) Byte carried[kBandColumns][kLineBytes];
  alignas(kLineBytes) Byte strips[2 * kStripBytes];
  Offsets strip_columns[kStripColumns + kLineBytes];
  std::int32_t strip_prefetches[kStripBytes / kLineBytes];
  WriteCombiningBuffer combining;
};

}  // namespace restride
