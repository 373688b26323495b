// The native form of plan.py.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace restride {

using Byte = unsigned char;
using Index = std::int64_t;

// The memory that a buffer stands for.
struct Span {
  Byte* data;
  Index size_bytes;
};

enum class BufferKind : std::uint8_t { kInput, kOutput, kScratch, kConstant };

// Where element (0, ..., 0) of one side of a copy lies.
struct Origin {
  BufferKind kind;
  Index index;  // Among the inputs or the outputs.
  Index offset_bytes;
};

// One axis of a copy. Strides are in bytes.
struct Axis {
  Index size;
  Index source_stride;
  Index destination_stride;
};

struct Copy {
  Index width_bytes;
  std::vector<Axis> axes;
  Origin source;
  Origin destination;
  std::string_view constant;  // The source's bytes, if it is a constant.
};

}  // namespace restride
