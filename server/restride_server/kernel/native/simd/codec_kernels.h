// What the codecs' kernels are given. No functions: codec_kernels.cpp includes this (see kernels.cpp).
#pragma once

#include "../formats.h"

namespace restride {

enum Encoder { kFp8Block, kFp8Row, kInt4, kMxfp4, kMlx4, kMlx8, kQ8, kQ4, kEncoderCount };
enum class Element { kE4M3, kE2M1, kInt8, kUint, kQ8, kQ4 };
enum class ScaleType { kFloat32, kBFloat16, kFloat16, kE4M3, kE8M0 };

// What a kernel found wrong, as bits. Its results then hold anything.
using Faults = unsigned;
constexpr Faults kNotFinite = 1, kOverflow = 2;

constexpr Index kGgufColumns = 32, kQ8BlockBytes = 34, kQ4BlockBytes = 18;

// A matrix whose rows each lie in one run. It is absent if `data` is null.
struct Rows {
  Byte* data;
  Index step_bytes;
};

struct Encoding {
  Encoder encoder;
  DType dtype;
  Index rows, columns, block_rows, block_columns;
  Rows values, codes, scales, biases;  // The last three have no gaps between their rows.
};

// The decoder works on this many columns at a time, so that its buffers stay in the first cache.
constexpr Index kChunkColumns = 2048;
// The columns that it finishes in one step. A narrower span must be one column.
constexpr Index kStepColumns = 16;

// The bytes of the 16-bit values that the codes of 4 bits stand for, under one scale.
struct CodeTable {
  Byte low[kLaneBytes], high[kLaneBytes];
};
constexpr Index kTableCount = 256;

struct Decoding {
  Element element;
  int bits;
  DType dtype;
  ScaleType scale_type;
  Index rows, columns, block_rows;
  Rows codes, result, scales, zeros, biases;
  float factor, zero;
  int span_shift;              // A span is 2^span_shift columns that are sure to share a scale. It is at most a chunk.
  const std::int32_t* places;  // For each span, its column of `scales`. Null if the spans are the blocks.
  const CodeTable* tables;     // For E2M1, one for each value of a scale of one byte. May be null.
  bool is_nontemporal;         // The rows of `result` then start on lanes.
};

// A kernel works on the rows from `begin`, which starts a block, up to `end`.
struct CodecKernels {
  Faults (*encode)(const Encoding& call, Index begin, Index end);
  Faults (*decode)(const Decoding& call, Index begin, Index end);
  void (*fill_tables)(const Decoding& call, CodeTable* tables);  // Null without a fast shuffle of bytes.
};

extern const CodecKernels portable_codec_kernels, avx2_codec_kernels, avx512_codec_kernels;

}  // namespace restride
