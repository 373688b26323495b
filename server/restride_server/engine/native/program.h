// A compiled plan. Building one can fail; once the buffers are checked, running it cannot.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "plan.h"

namespace restride {

using CancelFlag = std::atomic<bool>;

class Program {
 public:
  // Throws std::invalid_argument for a copy that no buffers could hold.
  void add(Copy& copy);
  // Throws std::invalid_argument unless every copy stays inside these buffers.
  void check(const std::vector<Span>& inputs, const std::vector<Span>& outputs) const;
  void run(const std::vector<Span>& inputs, const std::vector<Span>& outputs, const CancelFlag* cancel) const;

  Index scratch_bytes() const { return scratch_bytes_; }
  Index moved_bytes() const { return moved_bytes_; }

 private:
  std::vector<Copy> copies_;
  std::vector<Index> input_bytes_, output_bytes_;
  std::string constants_;
  Index scratch_bytes_ = 0, moved_bytes_ = 0;
};

}  // namespace restride
