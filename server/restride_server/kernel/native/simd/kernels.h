// The code that touches tensor bytes, as a table of functions for each instruction set.
#pragma once

#include "../formats.h"
#include "../types.h"

namespace restride {

// What a microkernel needs to know of a microtile: a box small enough for the first-level cache.
struct Microtile {
  Index width_bytes;
  // The kernel does its work once at each of these.
  const Offsets* repeats;
  Index repeat_count;

  // A transpose sees a matrix whose rows are contiguous in the source, and whose columns are so in the destination.
  // Either may stand for several axes, hence the tables.
  Index rows;
  Index columns;
  const Index* row_offsets;     // In the source.
  const Index* column_offsets;  // In the destination.
  // Byte shuffles for a short side: one for most vectors, and two for the last of a block (see transpose.h).
  Byte shuffles[3][kLaneBytes];

  // A move or a fill walks this axis, and writes `run_bytes` at each index.
  Axis walk;
  Index run_bytes;
};

// Contiguous runs of one length, between a tensor and a buffer.
struct Runs {
  const Offsets* offsets;
  Index count;
  Index run_bytes;
};

// The partial lines that wait for their other part, because a non-temporal store needs a whole line (see
// nontemporal.h).
struct WriteCombiningBuffer {
  static constexpr Index kSlots = 4096;
  static constexpr Index kPartialLines = 32;

  // For each slot, the last line of its last run, and where that run ended; null if nothing waits.
  alignas(kLineBytes) Byte tails[kSlots][kLineBytes];
  Byte* tail_ends[kSlots];

  // A ring of parts of lines, which wait for the rest of their line to reach the cache.
  struct PartialLine {
    Byte bytes[kLineBytes];
    Byte* destination;
    Index size_bytes;
  } partial_lines[kPartialLines];
  Index next_partial_line;
};

// The memory operations that overlap a microkernel's work: a little after each of its blocks (see pipeline.h).
struct Pipeline {
  // The lines of the next tile, for software prefetch.
  struct Prefetch {
    const Byte* source;
    const Byte* destination;  // Null if it bypasses the cache.
    const Offsets* next;
    const Offsets* end;  // Followed by `pace` spare entries.
    Index pace;          // Entries for each block.
    bool fits_level_1;   // They fit the first-level cache.
  } prefetch;

  // The microtile before, on its way from the staging buffer to the memory.
  struct WriteBack {
    // The whole lines that are left of the current run.
    const Byte* from;
    Byte* to;
    Byte* end;
    Index pace_bytes;  // For each block. Zero if nothing is staged.

    // The other runs, each of a line or more. `staged` has a spare line at each end.
    const Offsets* next_run;
    const Offsets* end_run;
    Index run_bytes;
    const Byte* staged;
    Byte* destination;
    Index next_slot;
    WriteCombiningBuffer* combining;
  } write_back;
};

using Kernel = void (*)(const Microtile& microtile, const Byte* source, Byte* destination, Pipeline& pipeline);

constexpr Index kLeastCastRun = 16;        // The elements of the widest vector.
constexpr Index kCastBlockElements = 128;  // A cast advances the pipeline after this many.

// Contiguous runs of a source, which a cast writes end to end.
struct CastRuns {
  const Index* offsets;
  Index count;
  Index length;  // In elements, and at least kLeastCastRun.
};

struct CastState {
  Cast cast;
  // One for each element that is written.
  const float* scale;
  const float* shift;
  bool is_refused;  // Set by an overflow that the cast refuses.
};

using CastKernel = void (*)(const CastRuns& runs, const Byte* source, Byte* buffer, CastState& state,
                            Pipeline& pipeline);

// The kernels for vectors of one size. Each array is indexed by log2 of the rows of its square block, less one.
struct VectorKernels {
  Index lanes;
  Kernel tall[4];          // A block of `lanes` squares, one under the other.
  Kernel wide[4];          // The same, side by side.
  Kernel broad[2];         // Two tall blocks side by side, for the squares that are too small to pay for a loop.
  Kernel square[2];        // Four tall blocks side by side, which take a whole line of each row.
  Kernel deinterleave[4];  // Few columns, from a dense source: pixels to planes.
  Kernel interleave[4];    // Few rows, to a dense destination: planes to pixels.
};

constexpr Index kRunsPackedPerBlock = 8;

struct Kernels {
  const char* name;
  const VectorKernels* vectors;  // Narrowest first.
  Index vector_count;
  // Indexed by log2 of `run_bytes`, rounded down; the last serves all longer runs.
  Kernel move[7];
  Kernel fill[7];
  Kernel move_exactly[5];           // Runs of 1, 2, 4, 8 and 16 bytes.
  Kernel move_nontemporal;          // A move of long runs that bypasses the cache.
  Kernel transpose_nontemporal[4];  // A transpose that bypasses the cache. Every column is whole, aligned lines.
  // Copies runs of a line or more into the packing buffer. A block is kRunsPackedPerBlock of them.
  void (*pack_runs)(const Runs& runs, const Byte* source, Byte* buffer, Pipeline& pipeline);
  // Writes back all that is left of a staged microtile.
  void (*drain)(Pipeline::WriteBack& write_back);
  // Writes what is left, and orders all non-temporal stores before any later store.
  void (*flush)(WriteCombiningBuffer& combining, Index slot_count);
  CastKernel (*cast_kernel)(const Cast& cast);
};

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels;

}  // namespace restride
