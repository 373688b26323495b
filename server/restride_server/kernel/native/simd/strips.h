// The kernel of staged bands (see banded.h). It is for vectors of two lanes.
#pragma once

#include "readers.h"
#include "transpose.h"

namespace restride {
namespace {

static_assert(kLineParts == 2);

// Transposes inside the lanes, which leaves each column one lane, and stores the vectors as they are.
template <int kSide>
RESTRIDE_INLINE void stage_part(Widest::Type (&v)[kSide], Byte* to) {
  if constexpr (kSide > 1) transpose_squares<kSide, RESTRIDE_LANES>(v);
  RESTRIDE_UNROLL
  for (int i = 0; i < kSide; ++i) Widest::store(to + i * kWidestBytes, v[i]);
}

template <class Reader, int kSide>
__attribute__((noinline, cold)) void stage_nonfinite_part(const Byte* source, const Index* rows, Byte* to,
                                                          CastState& state) {
  Widest::Type v[kSide];
  for (int i = 0; i < kSide; ++i) v[i] = Reader::read(source + rows[i], state);
  stage_part(v, to);
}

// Writes the columns of a staged strip one by one.
template <Index kPitch, bool kIsSkewed, bool kHasSeams>
class ColumnWriter {
 public:
  ColumnWriter(const StagedStrip& strip, WriteCombiningBuffer& combining)
      : strip_(strip), combining_(combining), next_(strip.columns), slot_(strip.first_slot) {}

  RESTRIDE_INLINE void write_next() {
    const Offsets* const column = next_++;
    const Byte* const lanes = strip_.lanes + column->source;
    Byte *const start = strip_.destination + column->destination, *const line = start - past_line(start);
    if constexpr (kHasSeams) write_seam(column, start);
    if constexpr (kIsSkewed) {
      write_lines(line, strip_.band_bytes, lanes);
    } else {
      const Index bytes = strip_.band_bytes - (line + strip_.band_bytes > start + strip_.rest_bytes ? kLineBytes : 0);
      past_line(start) % kLaneBytes == 0 ? write_lines(line, bytes, lanes + lead_to(start))
                                         : write_lines(line, bytes, lanes + lead_to(start), shift_to(start));
    }
  }

 private:
  // Unless it is skewed, a staged column has one block before the band. The line around `edge` starts in that block.
  static RESTRIDE_INLINE Index lead_to(const Byte* edge) {
    return std::size_t(kLineBytes - past_line(edge)) / kLaneBytes * kPitch;
  }
  static RESTRIDE_INLINE LaneShift shift_to(const Byte* edge) { return LaneShift(-past_line(edge) & (kLaneBytes - 1)); }

  // The column's last bytes and then its first, which meet as far into the line as `edge` is.
  RESTRIDE_INLINE Line ends_of(const Offsets* column, const Byte* edge) const {
    const Byte* const lanes = strip_.lanes + column->source;
    return kIsSkewed ? gather(lanes) : gather(lanes + lead_to(edge), shift_to(edge));
  }

  // Writes the line in which a column starts. The column that ends there is the one before, or else waits in a slot.
  RESTRIDE_INLINE void write_seam(const Offsets* column, Byte* start) {
    const Line head = ends_of(column, start);
    const auto join_to = [&](const Line& tail) {
      blend(tail, head, past_line(start)).store_nontemporal(start - past_line(start));
    };
    if (strip_.columns_adjoin && column != strip_.columns) {
      join_to(ends_of(column - 1, start));
    } else if (combining_.tail_ends[slot_] == start) {
      join_to(Line::load(combining_.tails[slot_]));
    } else {
      start_column_apart(combining_, slot_, head, start);
    }
    if (strip_.columns_adjoin && next_ != strip_.columns + strip_.column_count) return;
    Byte* const end = start + strip_.rest_bytes;
    ends_of(column, end).store(combining_.tails[slot_]);
    combining_.tail_ends[slot_] = end;
    if (++slot_ == strip_.slot_count) slot_ = 0;
  }

  static RESTRIDE_INLINE Widest::Type gather_part(const Byte* lanes, int part) {
    return Widest::load_lanes([&](int lane) { return lanes + (part * RESTRIDE_LANES + lane) * kPitch; });
  }
  static RESTRIDE_INLINE Line gather(const Byte* lanes) {
    return Line::of([&](int part) { return gather_part(lanes, part); });
  }
  static RESTRIDE_INLINE Line gather(const Byte* lanes, const LaneShift& shift) {
    return Line::of([&](int part) { return shift(gather_part(lanes, part), gather_part(lanes + kPitch, part)); });
  }

  template <class... Shift>
  static RESTRIDE_INLINE void write_lines(Byte* to, Index bytes, const Byte* lanes, Shift... shift) {
    RESTRIDE_UNROLL
    for (int i = kHasSeams; i < StagedStrip::kMostBlocks; ++i) {
      if (i * kLineBytes >= bytes) break;
      gather(lanes + i * kLineLanes * kPitch, shift...).store_nontemporal(to + i * kLineBytes);
    }
  }

  const StagedStrip& strip_;
  WriteCombiningBuffer& combining_;
  const Offsets* next_;
  Index slot_;
};

// Stages one strip and writes the one before. The two take turns every few lines: in longer bursts, the non-temporal
// stores would fill the store queue, and the prefetches the miss queue.
template <class Reader, bool kIsSkewed, bool kHasSeams>
RESTRIDE_KERNEL turn_strip(const SourceStrip& strip, const StagedStrip& before, LineState& state) {
  constexpr int kSide = kLaneBytes / Reader::kTargetBytes;
  // From group to group: an odd number of lines, which spreads a column over the sets of the cache.
  constexpr Index kPitch = (kSide | 1) * kLineBytes, kPartBytes = source_bytes_for<Reader>(kWidestBytes);
  constexpr int kPartsPerTurn = kSide > 4 ? 1 : kLineParts;
  ColumnWriter<kPitch, kIsSkewed, kHasSeams> writer(before, *state.combining);
  if (strip.row_count == 0) {
    for (Index i = 0; i < before.column_count; ++i) writer.write_next();
    return;
  }

  const Index turn_count = strip.row_count / kSide * strip.piece_count * (kLineParts / kPartsPerTurn);
  Index owed = -turn_count;
  for (Index row = 0; row < strip.row_count; row += kSide) {
    const bool is_in_next = row + strip.ahead_rows >= strip.row_count;
    const Byte* const ahead = is_in_next ? strip.next_origin : strip.origin;
    const Index ahead_row = row + strip.ahead_rows - (is_in_next ? strip.row_count : 0);
    const std::int32_t* offsets = strip.prefetched + ahead_row * strip.prefetched_per_row;
    if (is_in_next ? strip.next_starts_rows : strip.starts_rows) {
      const Index* const rows = strip.rows + ahead_row;
      for (int i = 0; i < kSide; ++i) __builtin_prefetch(ahead + (rows[i] - (strip.origin - strip.source)), 0, 2);
    }
    const Index* const rows = strip.rows + row;
    Byte* to = strip.lanes + std::size_t(row) / kSide * kPitch;
    for (const Byte* piece = strip.source; piece < strip.last_part + kPartBytes; piece += 2 * kPartBytes) {
      RESTRIDE_UNROLL
      for (int part = 0; part < kLineParts; ++part) {
        const Byte* const from =
            piece + part * kPartBytes < strip.last_part ? piece + part * kPartBytes : strip.last_part;
        typename Reader::Check check;
        Widest::Type v[kSide];
        RESTRIDE_UNROLL
        for (int i = 0; i < kSide; ++i) v[i] = Reader::read_finite(from + rows[i], check);
        Byte* const part_to = to + part * kSide * kWidestBytes;
        stage_part(v, part_to);
        if (!check.are_finite()) stage_nonfinite_part<Reader, kSide>(from, rows, part_to, state.cast);
        if ((part + 1) % kPartsPerTurn != 0) continue;

        RESTRIDE_UNROLL
        for (int i = 0; i < kSide * kPartsPerTurn / kLineParts; ++i, ++offsets) {
          if (2 * kPartBytes > kLineBytes) __builtin_prefetch(ahead + *offsets - kLineBytes, 0, 2);
          __builtin_prefetch(ahead + *offsets, 0, 2);
        }
        for (owed += before.column_count; owed >= 0; owed -= turn_count) writer.write_next();
      }
      to += strip.piece_bytes;
    }
  }
}

template <class Reader>
void transpose_strip(const SourceStrip& strip, const StagedStrip& before, LineState& state) {
  const auto turn = before.is_skewed
                        ? (before.has_seams ? turn_strip<Reader, true, true> : turn_strip<Reader, true, false>)
                        : (before.has_seams ? turn_strip<Reader, false, true> : turn_strip<Reader, false, false>);
  turn(strip, before, state);
}

}  // namespace
}  // namespace restride
