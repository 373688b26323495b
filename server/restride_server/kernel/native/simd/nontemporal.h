// Non-temporal stores, which bypass the cache. They spare reading the destination before writing it, but only as whole
// lines, and a run seldom starts or ends on one. So the end of a run waits in a slot of a write-combining buffer for
// the run that continues it. A part of a line that nothing completes is written through the cache, late, so that the
// non-temporal stores never queue behind it.
#pragma once

#include "kernels.h"
#include "vector.h"

namespace restride {
namespace {

RESTRIDE_INLINE Index past_line(const Byte* address) { return reinterpret_cast<std::uintptr_t>(address) % kLineBytes; }

// All loads come first, so that nothing can hold up a line that is half written.
RESTRIDE_INLINE void copy_line_nontemporal(const Byte* from, Byte* to) {
  Widest::Type parts[kLineBytes / kWidestBytes];
  RESTRIDE_UNROLL
  for (Index i = 0; i < kLineBytes; i += kWidestBytes) parts[i / kWidestBytes] = Widest::load(from + i);
  RESTRIDE_UNROLL
  for (Index i = 0; i < kLineBytes; i += kWidestBytes) Widest::store_nontemporal(to + i, parts[i / kWidestBytes]);
}

// Stores the first `head_bytes` of the line `head`, and the rest of the line `rest`.
RESTRIDE_INLINE void combine_line(const Byte* head, Index head_bytes, const Byte* rest, Byte* to) {
  static constexpr std::int64_t kOnesThenZeros[2 * kLineBytes / 8] = {-1, -1, -1, -1, -1, -1, -1, -1};
  const Byte* is_head = reinterpret_cast<const Byte*>(kOnesThenZeros) + kLineBytes - head_bytes;
  Byte line[kLineBytes];
  RESTRIDE_UNROLL
  for (Index i = 0; i < kLineBytes; i += kWidestBytes) {
    const auto mask = Widest::load(is_head + i);
    Widest::store(line + i, (Widest::load(head + i) & mask) | (Widest::load(rest + i) & ~mask));
  }
  copy_line_nontemporal(line, to);
}

void write_partial_line(WriteCombiningBuffer::PartialLine& partial) {
  if (partial.size_bytes) __builtin_memcpy(partial.destination, partial.bytes, partial.size_bytes);
  partial.size_bytes = 0;
}

// `from` has a whole line to read.
void defer_partial_line(WriteCombiningBuffer& combining, const Byte* from, Byte* to, Index size_bytes) {
  __builtin_prefetch(to, 1);
  WriteCombiningBuffer::PartialLine& partial = combining.partial_lines[combining.next_partial_line];
  combining.next_partial_line = (combining.next_partial_line + 1) % WriteCombiningBuffer::kPartialLines;
  write_partial_line(partial);
  copy_exactly<kLineBytes>(from, partial.bytes);
  partial.destination = to;
  partial.size_bytes = size_bytes;
}

RESTRIDE_INLINE void release_slot(WriteCombiningBuffer& combining, Index slot) {
  if (Byte* end = combining.tail_ends[slot]) {
    if (past_line(end)) defer_partial_line(combining, combining.tails[slot], end - past_line(end), past_line(end));
    combining.tail_ends[slot] = nullptr;
  }
}

// For a run that does not continue the last one in its slot.
__attribute__((noinline)) void start_new_run(WriteCombiningBuffer& combining, Index slot, const Byte* from, Byte* to) {
  release_slot(combining, slot);
  if (past_line(to)) defer_partial_line(combining, from, to, kLineBytes - past_line(to));
}

// Writes back about `quota_bytes` of a staged microtile. A run's partial lines are dealt with as it is opened.
__attribute__((noinline)) void write_back_runs(Pipeline::WriteBack& write_back, Index quota_bytes) {
  const Byte* from = write_back.from;
  Byte *to = write_back.to, *end = write_back.end;
  for (;;) {
    for (; to != end && quota_bytes > 0; from += kLineBytes, to += kLineBytes, quota_bytes -= kLineBytes) {
      copy_line_nontemporal(from, to);
    }
    if (quota_bytes <= 0 || write_back.next_run == write_back.end_run) break;

    WriteCombiningBuffer& combining = *write_back.combining;
    const Offsets run = *write_back.next_run++;
    const Index slot = write_back.next_slot++;
    from = write_back.staged + run.source;
    to = write_back.destination + run.destination;
    Byte* const run_end = to + write_back.run_bytes;
    end = run_end - past_line(run_end);
    const Index held_bytes = past_line(to);
    if (combining.tail_ends[slot] == to) {
      combine_line(combining.tails[slot], held_bytes, from - held_bytes, to - held_bytes);
      quota_bytes -= kLineBytes;
    } else if (held_bytes || combining.tail_ends[slot]) {
      start_new_run(combining, slot, from, to);
    }
    if (held_bytes) {
      from += kLineBytes - held_bytes;
      to += kLineBytes - held_bytes;
    }
    if (end != run_end) {
      copy_exactly<kLineBytes>(from + (end - to), combining.tails[slot]);
      combining.tail_ends[slot] = run_end;
    } else if (held_bytes) {
      combining.tail_ends[slot] = nullptr;
    }
  }
  write_back.from = from;
  write_back.to = to;
  write_back.end = end;
}

[[maybe_unused]] void drain(Pipeline::WriteBack& write_back) { write_back_runs(write_back, INT64_MAX); }

void flush(WriteCombiningBuffer& combining, Index slot_count) {
  for (Index slot = 0; slot < slot_count; ++slot) release_slot(combining, slot);
  for (WriteCombiningBuffer::PartialLine& partial : combining.partial_lines) write_partial_line(partial);
  fence_nontemporal_stores();
}

}  // namespace
}  // namespace restride
