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

RESTRIDE_INLINE void stream_line(const Byte* from, Byte* to) {
  RESTRIDE_UNROLL
  for (Index i = 0; i < kLineBytes; i += kWidestBytes) Widest::stream(to + i, Widest::load(from + i));
}

// Streams the first `head_bytes` of the line `head`, and the rest of the line `rest`.
RESTRIDE_INLINE void stream_joined(const Byte* head, Index head_bytes, const Byte* rest, Byte* to) {
  static constexpr std::int64_t kOnesThenZeros[2 * kLineBytes / 8] = {-1, -1, -1, -1, -1, -1, -1, -1};
  const Byte* is_head = reinterpret_cast<const Byte*>(kOnesThenZeros) + kLineBytes - head_bytes;
  RESTRIDE_UNROLL
  for (Index i = 0; i < kLineBytes; i += kWidestBytes) {
    const auto mask = Widest::load(is_head + i);
    Widest::stream(to + i, (Widest::load(head + i) & mask) | (Widest::load(rest + i) & ~mask));
  }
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
  }
}

void stream_runs(const Runs& given, const Byte* staged, Byte* destination, Unwritten& unwritten, Index first_slot,
                 Lookahead& lookahead) {
  const Runs runs = given;
  Lookahead ahead = lookahead;
  // One request for each line written: a burst of them would overflow the core's queue, and be dropped.
  const auto prefetch = [&ahead] {
    if (ahead.next != ahead.end) __builtin_prefetch(ahead.base + *ahead.next++, 0, 2);
  };
  for (Index run = 0, slot = first_slot; run < runs.count; ++run, ++slot) {
    const Byte* from = staged + runs.offsets[run].source;
    Byte* to = destination + runs.offsets[run].destination;
    const Index held_bytes = past_line(to);
    Index at = held_bytes ? kLineBytes - held_bytes : 0;
    if (unwritten.tail_ends[slot] == to) {
      stream_joined(unwritten.tails[slot], held_bytes, from - held_bytes, to - held_bytes);
      prefetch();
    } else {
      release_slot(unwritten, slot);
      if (at) postpone(unwritten, from, to, at);
    }
    for (; at + kLineBytes <= runs.run_bytes; at += kLineBytes) {
      stream_line(from + at, to + at);
      prefetch();
    }
    const bool has_tail = at < runs.run_bytes;
    if (has_tail) copy_exactly<kLineBytes>(from + at, unwritten.tails[slot]);
    unwritten.tail_ends[slot] = has_tail ? to + runs.run_bytes : nullptr;
  }
  lookahead.next = ahead.next;
}

void finish_stream(Unwritten& unwritten, Index slot_count) {
  for (Index slot = 0; slot < slot_count; ++slot) {
    release_slot(unwritten, slot);
    unwritten.tail_ends[slot] = nullptr;
  }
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
