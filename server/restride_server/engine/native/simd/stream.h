// Stores that bypass the cache. They spare reading the destination before writing it, but only as whole lines, and
// a run seldom starts or ends on one. So the end of a run waits in a slot for the run that continues it. A part of a
// line that nothing completes is written through the cache, late, so that the streamed stores never queue behind it.
#pragma once

#include "kernels.h"
#include "move.h"
#include "vector.h"

namespace restride {
namespace {

RESTRIDE_INLINE Index past_line(const Byte* address) { return reinterpret_cast<std::uintptr_t>(address) % kLineBytes; }

// All loads come first, so that nothing can hold up a line that is half written.
RESTRIDE_INLINE void stream_line(const Byte* from, Byte* to) {
  Widest::Type parts[kLineBytes / kWidestBytes];
  RESTRIDE_UNROLL
  for (Index i = 0; i < kLineBytes; i += kWidestBytes) parts[i / kWidestBytes] = Widest::load(from + i);
  RESTRIDE_UNROLL
  for (Index i = 0; i < kLineBytes; i += kWidestBytes) Widest::stream(to + i, parts[i / kWidestBytes]);
}

// Streams the first `head_bytes` of the line `head`, and the rest of the line `rest`.
RESTRIDE_INLINE void stream_joined(const Byte* head, Index head_bytes, const Byte* rest, Byte* to) {
  static constexpr std::int64_t kOnesThenZeros[2 * kLineBytes / 8] = {-1, -1, -1, -1, -1, -1, -1, -1};
  const Byte* is_head = reinterpret_cast<const Byte*>(kOnesThenZeros) + kLineBytes - head_bytes;
  Byte line[kLineBytes];
  RESTRIDE_UNROLL
  for (Index i = 0; i < kLineBytes; i += kWidestBytes) {
    const auto mask = Widest::load(is_head + i);
    Widest::store(line + i, (Widest::load(head + i) & mask) | (Widest::load(rest + i) & ~mask));
  }
  stream_line(line, to);
}

void write_fragment(Unwritten::Fragment& fragment) {
  if (fragment.size_bytes) __builtin_memcpy(fragment.destination, fragment.bytes, fragment.size_bytes);
  fragment.size_bytes = 0;
}

// `from` has a whole line to read.
void postpone(Unwritten& unwritten, const Byte* from, Byte* to, Index size_bytes) {
  __builtin_prefetch(to, 1);
  Unwritten::Fragment& fragment = unwritten.fragments[unwritten.next_fragment];
  unwritten.next_fragment = (unwritten.next_fragment + 1) % Unwritten::kFragments;
  write_fragment(fragment);
  copy_exactly<kLineBytes>(from, fragment.bytes);
  fragment.destination = to;
  fragment.size_bytes = size_bytes;
}

RESTRIDE_INLINE void release_slot(Unwritten& unwritten, Index slot) {
  if (Byte* end = unwritten.tail_ends[slot]) {
    postpone(unwritten, unwritten.tails[slot], end - past_line(end), past_line(end));
    unwritten.tail_ends[slot] = nullptr;
  }
}

// For a run that does not continue the last one in its slot.
__attribute__((noinline)) void start_afresh(Unwritten& unwritten, Index slot, const Byte* from, Byte* to) {
  release_slot(unwritten, slot);
  if (past_line(to)) postpone(unwritten, from, to, kLineBytes - past_line(to));
}

void stream_runs(const Runs& runs, const Byte* staged, Byte* destination, Unwritten& unwritten, Index first_slot,
                 Lookahead& lookahead) {
  const Index run_bytes = runs.run_bytes;
  const Byte* const ahead = lookahead.base;
  const Index* next = lookahead.next;
  // One request for each line written: a burst of them would overflow the core's queue, and be dropped.
  const auto prefetch = [&] { __builtin_prefetch(ahead + *next++, 0, 3); };
  Index slot = first_slot;
  for (const Offsets *run = runs.offsets, *end = run + runs.count; run != end; ++run, ++slot) {
    const Byte* from = staged + run->source;
    Byte* to = destination + run->destination;
    Byte* const run_end = to + run_bytes;
    const Index held_bytes = past_line(to);
    if (next > lookahead.end) next = lookahead.end;
    if (unwritten.tail_ends[slot] == to) {
      stream_joined(unwritten.tails[slot], held_bytes, from - held_bytes, to - held_bytes);
    } else if (held_bytes || unwritten.tail_ends[slot]) {
      start_afresh(unwritten, slot, from, to);
    }
    if (held_bytes) {
      prefetch();
      from += kLineBytes - held_bytes;
      to += kLineBytes - held_bytes;
    }
    for (const Byte* last = run_end - kLineBytes; to <= last; from += kLineBytes, to += kLineBytes) {
      stream_line(from, to);
      prefetch();
    }
    if (to != run_end) {
      copy_exactly<kLineBytes>(from, unwritten.tails[slot]);
      unwritten.tail_ends[slot] = run_end;
    } else if (held_bytes) {
      unwritten.tail_ends[slot] = nullptr;
    }
  }
  lookahead.next = next;
}

void finish_stream(Unwritten& unwritten, Index slot_count) {
  for (Index slot = 0; slot < slot_count; ++slot) release_slot(unwritten, slot);
  for (Unwritten::Fragment& fragment : unwritten.fragments) write_fragment(fragment);
  fence_streamed_stores();
}

// Runs of many lines need no staging. Each is read as several streams.
void stream_long(const Strip& strip, const Byte* source, Byte* destination) {
  constexpr Index kParts = 4;
  const Index run_bytes = strip.run_bytes;
  for_each_run(strip, source, destination, [run_bytes](const Byte* from, Byte* to) {
    Index at = (kLineBytes - past_line(to)) % kLineBytes;
    __builtin_memcpy(to, from, at);
    const Index part_bytes = (run_bytes - at) / (kParts * kLineBytes) * kLineBytes;
    for (const Index end = at + part_bytes; at < end; at += kLineBytes) {
      RESTRIDE_UNROLL
      for (Index part = 0; part < kParts; ++part) stream_line(from + at + part * part_bytes, to + at + part * part_bytes);
    }
    for (at += (kParts - 1) * part_bytes; at + kLineBytes <= run_bytes; at += kLineBytes) stream_line(from + at, to + at);
    __builtin_memcpy(to + at, from + at, run_bytes - at);
  });
}

}  // namespace
}  // namespace restride
