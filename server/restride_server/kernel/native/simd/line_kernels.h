// The kernels that write a destination as whole, aligned cache lines, as a table for each instruction set.
#pragma once

#include "kernels.h"

namespace restride {

// The rows of the next tile, which a kernel prefetches kPrefetchedRows at a time, each from start to end.
struct RowPrefetch {
  static constexpr Index kPrefetchedRows = 4, kPaceUnit = 1024;

  const Byte* source;
  const Index* rows;  // Up to kPrefetchedRows - 1 steps past `end` are read too.
  const Index* end;
  Index row_step;  // Rows that adjoin in the source count as one, and this many entries are skipped.
  Index row_bytes;
  Index pace;  // Steps for each line that is written, times kPaceUnit.
};

// Some rows and columns of a matrix whose rows are contiguous in the source, and whose columns are so in the
// destination (see banded.h). A block is the rows that fill one line of each column, or one row of wide elements.
struct Band {
  static constexpr Index kRunBlocks = 8;

  const Index* rows;  // Offsets in the source. The block before the first is at negative indices.
  Index first_block, block_count;
  const Index* columns;  // Offsets in the destination.
  Index column_count;
  Index column_bytes;  // Of a whole column.
  Index width_bytes;   // Of an element in the destination.
  bool is_skewed;      // The rows are so chosen that each block is an aligned line of every column.
  bool continues;      // `carried` has the block before the first.
  Byte (*carried)[kLineBytes];
  RowPrefetch prefetch;
};

// A strip that is to be staged (see banded.h). A piece is a line's worth of its columns, and a part half of that.
struct SourceStrip {
  const Byte* source;
  const Byte* last_part;  // It ends where the strip does, and so may overlap the part before.
  const Index* rows;      // Offsets from either.
  Index row_count, piece_count;
  Byte* lanes;        // The staging buffer.
  Index piece_bytes;  // In that.

  // The last byte of each piece of each row, from a strip's origin. The prefetch runs some rows ahead, and so ends in
  // the next strip.
  const std::int32_t* prefetched;
  Index prefetched_per_row, ahead_rows;
  const Byte *origin, *next_origin;
  bool starts_rows, next_starts_rows;  // No strip before has fetched the line in which a row starts.
};

// A strip that is staged, and is to be written.
struct StagedStrip {
  static constexpr Index kMostBlocks = 8;

  const Byte* lanes;
  Byte* destination;
  const Offsets* columns;  // From those two to each column's first lane, and to its first byte in the band.
  Index column_count;
  Index band_bytes, rest_bytes;  // Of a column: its blocks in this band, and all from this band's start to its end.
  bool is_skewed, has_seams;
  bool columns_adjoin;           // Each starts where the one before ends.
  Index first_slot, slot_count;  // Columns that share a slot of the write-combining buffer may adjoin.
};

// What one thread's kernels share from tile to tile.
struct LineState {
  // The last bytes of a column, which wait for the column that continues them, and where they end.
  alignas(kLineBytes) Byte held[kLineBytes];
  Byte* held_end;
  WriteCombiningBuffer* combining;
  CastState cast;
  Index slot_count = 0;  // That are in use in `combining`.
};

using BandKernel = void (*)(const Band& band, const Byte* source, Byte* destination, LineState& state);
using StripKernel = void (*)(const SourceStrip& strip, const StagedStrip& before, LineState& state);

constexpr Index kMostWindows = 6, kMostCastWindows = 4, kLineLanes = kLineBytes / kLaneBytes;

// How one line is picked out of windows of the source (see walked.h).
struct LinePattern {
  // For each window, where each byte of the line lies in it. 0x80 if it does not.
  alignas(kLineBytes) Byte indices[kMostWindows][kLineBytes];
  Index part_offsets[kLineLanes];  // From the line's first pixel to that of each part that has windows of its own.
  Index phase_elements;            // From the start of a pixel to the line's.
  // The next line's pattern, and its first pixel.
  const LinePattern* next;
  Index next_offset;
};

// Consecutive lines of one run of the destination.
struct Walk {
  Index line_count;
  bool is_nontemporal;

  const LinePattern* pattern;  // Of the first line. It returns after `period` lines, `period_offset` further on.
  Index period, period_offset;
  const Index* window_offsets;

  // One number each if `has_uniform_factors`. Otherwise one for each element, from the start of a pixel.
  const float* scale;
  const float* shift;
  bool has_uniform_factors;

  // Offsets of lines to prefetch meanwhile.
  const Byte* prefetch_source;
  const Index* prefetch;
  const Index* prefetch_end;
};

using WalkKernel = void (*)(const Walk& walk, const Byte* source, Byte* destination, CastState& state);

// The kernels that read their source in one way: as it is, or through a cast.
struct ReaderKernels {
  BandKernel transpose;
  BandKernel transpose_in_runs;  // Null for a cast, and where a line is one register.
  StripKernel transpose_strip;   // Null where a line is one register.
  BandKernel move;               // For elements of a line or more.
  WalkKernel run;                // For a source that is contiguous too.
};

struct LineKernels {
  Index window_bytes;                                   // How far a byte shuffle reaches.
  Index most_windows;                                   // For a line, beyond which a transpose is faster.
  const ReaderKernels* (*for_copy)(Index width_bytes);  // `transpose` serves 1, 2, 4, 8 and 16 bytes.
  const ReaderKernels* (*for_cast)(const Cast& cast);   // Null for a pair that has none.
  WalkKernel (*permute)(Index window_count);
  WalkKernel (*permute_shared)(Index window_count);  // Both lanes of a register have the same windows. Or null.
  WalkKernel (*permute_and_cast)(DType target, Index window_count);  // From uint8, with a scale and a shift. Or null.
  // Writes less than a line, through the cache. `from` has a whole line to read.
  void (*write_part)(LineState& state, const Byte* from, Byte* to, Index size_bytes);
  // Writes what is left, and orders all non-temporal stores before any later store.
  void (*finish)(LineState& state);
};

extern const LineKernels avx2_line_kernels, avx512_line_kernels;

}  // namespace restride
