// A cache line in registers, and the seam between two runs of the destination that share a line.
#pragma once

#include "line_kernels.h"
#include "nontemporal.h"
#include "vector.h"

namespace restride {
namespace {

constexpr int kLineParts = kLineBytes / kWidestBytes;

struct Line {
  Widest::Type parts[kLineParts];

  // Part i is `make(i)`.
  template <class Make>
  static RESTRIDE_INLINE Line of(Make make) {
    Line line;
    RESTRIDE_UNROLL
    for (int i = 0; i < kLineParts; ++i) line.parts[i] = make(i);
    return line;
  }
  static RESTRIDE_INLINE Line load(const Byte* from) {
    return of([&](int i) { return Widest::load(from + i * kWidestBytes); });
  }
  RESTRIDE_INLINE void store(Byte* to) const {
    RESTRIDE_UNROLL
    for (int i = 0; i < kLineParts; ++i) Widest::store(to + i * kWidestBytes, parts[i]);
  }
  RESTRIDE_INLINE void store_nontemporal(Byte* to) const {
    RESTRIDE_UNROLL
    for (int i = 0; i < kLineParts; ++i) Widest::store_nontemporal(to + i * kWidestBytes, parts[i]);
  }
  // For lines that are written in order.
  RESTRIDE_INLINE void store(Byte* to, bool is_nontemporal) const {
    if (is_nontemporal) return store_nontemporal(to);
    constexpr Index kAheadBytes = 4096;
    __builtin_prefetch(to + kAheadBytes, 1);
    store(to);
  }
};

// Byte i is `i - kFirst` from kFirst up to kEnd, and 0x80 elsewhere, for which a shuffle gives zero.
template <int kSize, int kFirst, int kEnd>
struct Ramp {
  constexpr Ramp() : bytes() {
    for (int i = 0; i < kSize; ++i) bytes[i] = i >= kFirst && i < kEnd ? i - kFirst : 0x80;
  }
  alignas(kLineBytes) Byte bytes[kSize];
};

// In each lane, the bytes of `early` from `offset` on, and then the first bytes of `late`.
class LaneShift {
 public:
  explicit LaneShift(Index offset)
      : early_(Widest::repeat(kRamp.bytes + kLaneBytes + offset)), late_(Widest::repeat(kRamp.bytes + offset)) {}

  RESTRIDE_INLINE Widest::Type operator()(Widest::Type early, Widest::Type late) const {
    return Widest::shuffle(early, early_) | Widest::shuffle(late, late_);
  }

 private:
  static constexpr Ramp<3 * kLaneBytes, kLaneBytes, 2 * kLaneBytes> kRamp{};
  Widest::Type early_, late_;
};

// The first `count` bytes of `head`, and the others of `rest`.
RESTRIDE_INLINE Line blend(const Line& head, const Line& rest, Index count) {
  static constexpr std::int64_t kOnesThenZeros[2 * kLineBytes / 8] = {-1, -1, -1, -1, -1, -1, -1, -1};
  const Line is_head = Line::load(reinterpret_cast<const Byte*>(kOnesThenZeros) + kLineBytes - count);
  return Line::of([&](int i) { return (head.parts[i] & is_head.parts[i]) | (rest.parts[i] & ~is_head.parts[i]); });
}

// The last `count` bytes of `before`, and then the first bytes of `after`. `count` is less than a line.
RESTRIDE_INLINE Line join(const Line& before, const Line& after, Index count) {
#if RESTRIDE_LANES == 4
  static constexpr Ramp<2 * kLineBytes, 0, 2 * kLineBytes> kRamp;
  return {_mm512_permutex2var_epi8(before.parts[0], Widest::load(kRamp.bytes + kLineBytes - count), after.parts[0])};
#else
  // A load that straddles two recent stores would wait for both, so whole lanes are loaded and then shifted.
  alignas(kLineBytes) Byte both[2 * kLineBytes];
  before.store(both);
  after.store(both + kLineBytes);
  const Index rest = count % kLaneBytes;
  const auto lanes_from = [&](const Byte* first) {
    return Widest::load_lanes([&](int lane) { return first + lane * kLaneBytes; });
  };
  const LaneShift shift(kLaneBytes - rest);
  return Line::of([&](int i) {
    const Byte* const late = both + kLineBytes - (count - rest) + i * kWidestBytes;
    return shift(lanes_from(late - kLaneBytes), lanes_from(late));
  });
#endif
}

void write_part(LineState& state, const Byte* from, Byte* to, Index size_bytes) {
  defer_partial_line(*state.combining, from, to, size_bytes);
}

void release_held(LineState& state) {
  const Index count = past_line(state.held_end);
  if (!count) return;
  Byte bytes[kLineBytes];
  const Line held = Line::load(state.held);
  join(held, held, count).store(bytes);
  write_part(state, bytes, state.held_end - count, count);
}

__attribute__((noinline)) void start_apart(LineState& state, const Byte* head, Byte* to) {
  release_held(state);
  past_line(to) ? write_part(state, head, to, kLineBytes - past_line(to)) : Line::load(head).store_nontemporal(to);
}

// Writes the line in which a run of the destination starts, and holds the run's last bytes for the next one. `head` and
// `tail` are the run's first and last line's worth of bytes.
RESTRIDE_INLINE void write_seam(LineState& state, const Line& head, const Line& tail, Byte* to, Index run_bytes) {
  if (state.held_end == to) {
    join(Line::load(state.held), head, past_line(to)).store_nontemporal(to - past_line(to));
  } else {
    Byte bytes[kLineBytes];
    head.store(bytes);
    start_apart(state, bytes, to);
  }
  tail.store(state.held);
  state.held_end = to + run_bytes;
}

__attribute__((noinline)) void start_run_in_line(WriteCombiningBuffer& combining, Index slot, const Byte* line,
                                                 Byte* start) {
  start_new_run(combining, slot, line + past_line(start), start);
  if (!past_line(start)) Line::load(line).store_nontemporal(start);
}

// For a column that does not continue the one in its slot. `line` has its first bytes in their place.
RESTRIDE_INLINE void start_column_apart(WriteCombiningBuffer& combining, Index slot, const Line& line, Byte* start) {
  alignas(kLineBytes) Byte bytes[2 * kLineBytes];
  line.store(bytes);
  start_run_in_line(combining, slot, bytes, start);
}

void finish(LineState& state) {
  release_held(state);
  flush(*state.combining, state.slot_count);
}

}  // namespace
}  // namespace restride
