// A batch of calls that encode or decode quantized matrices. Adding a call can fail, and running the batch cannot: it
// only reports what is wrong with the values. `EncodeCall` and `DecodeCall` in restride/mapping/interfaces.py say what
// the calls mean.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "machine.h"
#include "plan.h"
#include "schedule.h"

namespace restride {

// Memory that the caller vouches for. Each row lies in one run.
struct Matrix {
  Byte* data;
  Index rows, columns, width_bytes, step_bytes;
};

struct EncodeCall {
  std::string encoder, dtype;
  Index group;  // The columns of a block, for the formats in which they vary.
  Matrix values;
  std::vector<Span> results;
};

struct DecodeCall {
  std::string element, dtype, scale_dtype;
  Index bits, block_rows, block_columns, zero;
  float factor;
  Matrix codes, result;
  std::optional<Matrix> scales, zeros, biases, groups;  // `groups` has one row.
};

class CodecBatch {
 public:
  // Both throw std::invalid_argument unless the call stays inside its memory, which must outlive the batch.
  void add(const EncodeCall& call);
  void add(const DecodeCall& call);

  // The faults of each call. Returns early once `cancel` is set.
  std::vector<Faults> run(const CancelFlag& cancel) const;

  Index work_bytes() const { return work_bytes_; }

 private:
  struct Step {
    std::variant<Encoding, Decoding> call;
    std::vector<std::int32_t> places = {};
    std::vector<CodeTable> tables = {};
  };
  // Some rows of a step: what a thread takes at a time.
  struct Piece {
    Index step, begin, end;
  };

  void add_step(Step step, const Matrix& values, Index least_rows);

  Machine machine_ = this_machine();
  std::vector<Step> steps_;
  std::vector<Piece> pieces_;
  Index work_bytes_ = 0;
};

}  // namespace restride
