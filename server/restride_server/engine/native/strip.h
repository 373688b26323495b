// Picks the kernel for a strip, and builds the tables that it reads.
#pragma once

#include <vector>

#include "axes.h"
#include "simd/kernels.h"

namespace restride {

class StripKernel {
 public:
  // With `streams`, the strip must be made of long runs, which bypass the cache.
  StripKernel(Axes axes, const Kernels& kernels, bool streams);
  StripKernel(const StripKernel&) = delete;  // `strip_` points into the tables.

  void operator()(const Byte* source, Byte* destination) const { kernel_(strip_, source, destination); }

 private:
  bool choose_transpose(Axes axes, Offsets origin, const Kernels& kernels);
  bool choose_fill(Axes axes, Offsets origin, const Kernels& kernels);
  void choose_move(Axes axes, Offsets origin, const Kernels& kernels);

  Kernel kernel_ = nullptr;
  Strip strip_{};
  std::vector<Offsets> repeats_;
  std::vector<Index> row_offsets_, column_offsets_;
};

}  // namespace restride
