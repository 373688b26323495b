// Picks the microkernel for a microtile, and builds the tables that it reads.
#pragma once

#include <vector>

#include "axes.h"
#include "simd/kernels.h"

namespace restride {

// A run of this length bypasses the cache as it is: its two partial lines do not matter.
constexpr Index kLongRunBytes = 16 << 10;

class Microkernel {
 public:
  Microkernel(Axes axes, const Kernels& kernels);
  Microkernel(const Microkernel&) = delete;  // `microtile_` points into the tables.

  void write(const Byte* source, Byte* destination, Pipeline& pipeline) const {
    kernel_(microtile_, source, destination, pipeline);
  }

  // Whether the microtile can bypass the cache on its way to `destination` without being staged.
  bool can_write_nontemporal(const Byte* destination) const {
    return nontemporal_kernel_ && (reinterpret_cast<std::uintptr_t>(destination) & nontemporal_mask_) == 0;
  }
  void write_nontemporal(const Byte* source, Byte* destination, Pipeline& pipeline) const {
    nontemporal_kernel_(microtile_, source, destination, pipeline);
  }

  // Whether no transpose or fill fits, so that elements go one by one.
  bool moves_elements() const { return moves_elements_; }

  // Whether each block takes a line's worth of each of its rows, so that no line need stay in the cache for the next.
  bool reads_whole_lines() const { return reads_whole_lines_; }

  // How often `write` and `write_nontemporal` advance the pipeline.
  Index block_count() const { return block_count_; }
  Index nontemporal_block_count() const { return nontemporal_block_count_; }

 private:
  bool choose_transpose(Axes axes, Offsets origin, const Kernels& kernels);
  void choose_nontemporal_transpose(const Kernels& kernels);
  bool choose_fill(Axes axes, Offsets origin, const Kernels& kernels);
  void choose_move(Axes axes, Offsets origin, const Kernels& kernels);

  Kernel kernel_ = nullptr, nontemporal_kernel_ = nullptr;
  bool moves_elements_ = false, reads_whole_lines_ = false;
  std::uintptr_t nontemporal_mask_ = 0;
  Index block_count_ = 1, nontemporal_block_count_ = 1;
  Microtile microtile_{};
  std::vector<Offsets> repeats_;
  std::vector<Index> row_offsets_, column_offsets_;
};

}  // namespace restride
