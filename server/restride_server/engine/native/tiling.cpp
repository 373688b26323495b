#include "tiling.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "strip.h"
#include "tune.h"

namespace restride {
namespace {

constexpr auto kSource = &Axis::source_stride;
constexpr auto kDestination = &Axis::destination_stride;

// A size near `wanted` to cut an axis into. It wastes the least on the overlap of the last piece, and on the overlap
// inside each piece, which is worked through in steps of `step`.
Index piece_size(Index size, Index wanted, Index step) {
  if (2 * size <= 3 * wanted) return size;
  Index best = size;
  double best_cost = std::numeric_limits<double>::max();
  const auto consider = [&](Index piece) {
    if (piece < step || piece > size) return;
    const double distance = double(std::abs(piece - wanted)) / double(wanted);
    // Any overlap breaks the streams that it falls in.
    const double breaks = (piece % step ? 0.05 : 0) + (size % piece ? 0.01 : 0);
    const double cost = double(divide_up(size, piece) * (piece + round_up(piece, step))) * (1 + distance / 16 + breaks);
    if (cost < best_cost) best = piece, best_cost = cost;
  };
  const Index nearest = std::max(step, wanted / step * step);
  for (Index distance = 0; distance <= std::min(wanted / 2, 16 * step); distance += step) {
    consider(nearest + distance);
    consider(nearest - distance);
  }
  const Index count = std::max<Index>(2, (size + wanted / 2) / wanted);
  consider(divide_up(size, count));
  consider(round_up(divide_up(size, count), step));
  return best;
}

// Grows a box inside a copy, along the axes that are nearest together on one side.
class Box {
 public:
  explicit Box(const Axes& whole) : whole_(whole), box_(whole) {
    for (Axis& axis : box_) axis.size = 1;
  }

  // Until the box holds about `run_bytes` that are neighbours on that side.
  void grow_run(Index Axis::*stride, Index run_bytes) {
    Index inner_bytes = 1;
    for (const int i : order_by(whole_, stride)) {
      if (inner_bytes >= run_bytes) return;
      widen(i, divide_up(run_bytes, inner_bytes), inner_bytes);
      if (box_[i].size < whole_[i].size) return;
      inner_bytes *= box_[i].size;
    }
  }

  // Until the box holds about `bytes` in all.
  void grow_volume(Index Axis::*stride, Index bytes) {
    Index inner_bytes = 1;
    for (const int i : order_by(whole_, stride)) {
      if (3 * volume(box_) >= 2 * bytes) return;
      widen(i, divide_up(bytes, volume(box_) / box_[i].size), inner_bytes);
      if (box_[i].size < whole_[i].size) return;
      inner_bytes *= box_[i].size;
    }
  }

  // From now on, the box grows by whole copies of what it is now, where it can.
  void keep_as_step() { step_ = box_; }

  const Axes& axes() const { return box_; }

 private:
  void widen(int i, Index wanted, Index inner_bytes) {
    if (wanted <= box_[i].size) return;
    Index step = step_.empty() ? 1 : step_[i].size;
    if (step_.empty()) {
      // Kernels like whole vectors, both across this axis and with the axes inside it.
      const Index width = whole_[0].size;
      const bool is_innermost = std::abs(whole_[i].source_stride) == width || whole_[i].destination_stride == width;
      const Index unit_bytes = i > 0 && is_innermost ? width : inner_bytes;
      while (step * unit_bytes % kLineBytes != 0 && 2 * step <= wanted) step *= 2;
    }
    const Index size = whole_[i].size, piece = piece_size(size, wanted, step);
    // A short axis that no piece fits is better left whole.
    const bool wastes = 8 * round_up(size, piece) > 9 * size && size <= 8 * piece;
    box_[i].size = std::max(box_[i].size, wastes && step_.empty() ? size : piece);
  }

  Axes whole_, box_, step_;
};

// Whether more of a box's lines on one side fall into one set of the first-level cache than the set can hold.
bool crowds_a_set(const Axes& box, Index Axis::*stride, Index most_runs) {
  constexpr Index kSets = 64, kWays = 8;
  Axes outer;
  for (const Axis& axis : box) {
    if (std::abs(axis.*stride) >= kLineBytes) outer.push_back({axis.size, std::abs(axis.*stride), 0});
  }
  std::sort(outer.begin(), outer.end(), [](const Axis& a, const Axis& b) { return a.source_stride < b.source_stride; });
  Index lines[kSets] = {}, runs = 0;
  for (const Offsets& run : enumerate(outer)) {
    if (++runs > most_runs) break;
    if (++lines[run.source / kLineBytes % kSets] > kWays) return true;
  }
  return false;
}

// The box with its destination made one run, by filling in the axes between its runs.
Axes closed(const Axes& whole, Axes box) {
  std::size_t last = box.size() - 1;
  while (last > 0 && box[last].size == 1) --last;
  std::copy(whole.begin(), whole.begin() + last, box.begin());
  return box;
}

}  // namespace

Index run_bytes_of(const Axes& box, Index Axis::*stride) {
  Index run_bytes = 1;
  for (const int i : order_by(box, stride)) {
    if (box[i].size > 1 && std::abs(box[i].*stride) != run_bytes) break;
    run_bytes *= box[i].size;
  }
  return run_bytes;
}

namespace {

Tiling cached_tiling(const Axes& axes, const Machine& machine) {
  Tiling tiling;
  Box box(axes);
  box.grow_run(kSource, TUNE(drs, 64));
  box.grow_run(kDestination, TUNE(drd, 128));
  box.grow_volume(kSource, TUNE(dstrip, 4 << 10));
  tiling.strip = box.axes();
  box.keep_as_step();
  // The tile whose runs are longest on both sides, since each new run is a wait for the memory.
  const Index most = TUNE(dtile, std::clamp<Index>(machine.level_2_bytes / 8, 32 << 10, 128 << 10)), enough = TUNE(drun, 2048);
  double best_cost = std::numeric_limits<double>::max();
  for (Index source_bytes = 128; source_bytes <= enough; source_bytes *= 2) {
    Box rows = box;
    rows.grow_run(kSource, source_bytes);
    if (!tiling.tile.empty() && 2 * volume(rows.axes()) > 3 * most) break;
    Box tile = rows;
    tile.grow_run(kDestination, enough);
    if (volume(tile.axes()) > most) (tile = rows).grow_volume(kDestination, most);
    tile.grow_volume(kDestination, TUNE(dmin, 8 << 10));
    const auto cost_of = [&](auto side) { return 1 / double(std::min(run_bytes_of(tile.axes(), side), enough)); };
    const double cost = cost_of(kSource) + cost_of(kDestination) * double(TUNE(dw, 15)) / 10;
    if (cost < best_cost) best_cost = cost, tiling.tile = tile.axes();
  }
  tiling.gathers = TUNE(gather, axes[0].size < 32 && crowds_a_set(tiling.strip, kSource, 512));
  tiling.prefetches = TUNE(pf, volume(axes) >= (128 << 10));
  return tiling;
}

Tiling streamed_tiling(const Axes& axes) {
  Tiling tiling;
  const auto strip_with = [&](Index source_bytes) {
    Box box(axes);
    box.grow_run(kSource, source_bytes);
    box.grow_run(kDestination, TUNE(rd, 128));
    const Axes whole_runs = closed(axes, box.axes());
    if (volume(whole_runs) <= TUNE(close, 12 << 10)) box.grow_run(kDestination, volume(whole_runs));
    box.grow_volume(kSource, TUNE(strip, 4 << 10));
    return box;
  };
  Box box = strip_with(TUNE(srs, kLaneBytes));
  tiling.gathers = TUNE(gather, axes[0].size < 32 && crowds_a_set(box.axes(), kSource, 512));
  if (tiling.gathers) box = strip_with(TUNE(grs, kLineBytes));
  tiling.strip = box.axes();
  box.keep_as_step();
  box.grow_volume(kSource, TUNE(tile, 16 << 10));
  Box largest = box;
  largest.grow_volume(kSource, TUNE(gtile, 128 << 10));
  box.grow_run(kSource, TUNE(rs, 4096));
  tiling.tile = volume(box.axes()) < volume(largest.axes()) ? box.axes() : largest.axes();
  tiling.prefetches = TUNE(pf, 1);
  tiling.streams = true;
  return tiling;
}

}  // namespace

Tiling choose_tiling(const Axes& axes, const Machine& machine) {
  const Index bytes = volume(axes), width = axes[0].size;
  if (bytes <= TUNE(one, 16 << 10)) return {axes, axes};

  const bool streams = TUNE(st, machine.streaming == Streaming::kAuto ? bytes >= (8 << 20) : machine.streaming == Streaming::kAlways) && run_bytes_of(axes, kDestination) >= 256;
  if (width >= (streams ? kLongRunBytes : TUNE(dlong, 1024))) {
    Box box(axes);
    box.grow_volume(kDestination, streams ? 256 << 10 : 64 << 10);
    return {box.axes(), box.axes(), false, false, streams};
  }
  if (!streams) return cached_tiling(axes, machine);
  if (machine.streams_slowly && machine.streaming == Streaming::kAuto && TUNE(st, 0) == 0) {
    Tiling cached = cached_tiling(axes, machine);
    if (run_bytes_of(cached.tile, kDestination) >= TUNE(keep, 1024)) return cached;
  }
  return streamed_tiling(axes);
}

}  // namespace restride
