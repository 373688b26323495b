#include "schedule.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "tune.h"

namespace restride {
namespace {

using Loop = Schedule::Loop;

Loop loop_along(const Axis& outer, Index inner_size) {
  const auto at = [&](Index index) { return Offsets{index * outer.source_stride, index * outer.destination_stride}; };
  return {divide_up(outer.size, inner_size), at(inner_size), at(outer.size - inner_size)};
}

Offsets offsets_at(const Loop& loop, Index i) {
  return i + 1 < loop.count ? Offsets{i * loop.step.source, i * loop.step.destination} : loop.last;
}

// Counts through nested loops.
class Odometer {
 public:
  Odometer(const std::vector<Loop>& loops, Index position) : loops_(loops) {
    for (std::size_t i = 0; i < loops.size(); ++i) {
      indices_[i] = position % loops[i].count;
      position /= loops[i].count;
    }
  }

  // The offsets of this position. Then moves to the next, which after the last is the first.
  Offsets take() {
    Offsets sum{0, 0};
    bool carries = true;
    for (std::size_t i = 0; i < loops_.size(); ++i) {
      const Offsets offsets = offsets_at(loops_[i], indices_[i]);
      sum = {sum.source + offsets.source, sum.destination + offsets.destination};
      if (carries && (carries = ++indices_[i] == loops_[i].count)) indices_[i] = 0;
    }
    return sum;
  }

 private:
  const std::vector<Loop>& loops_;
  Index indices_[64];  // Each loop at least doubles a copy's size.
};

// One side of a box, laid out in a buffer as padded runs.
struct Buffered {
  Axes box;                   // With that side's strides those of the buffer.
  std::vector<Offsets> runs;  // From the tensor (as the source) to the buffer (as the destination).
  Index run_bytes = 1;
  Index origin = 0;  // Of the box in the buffer.
  Index size_bytes = 0;
};

// A run stops taking axes once it has `enough_bytes`. Strides between runs are odd numbers of lines, so that the runs
// spread over all the sets of a cache.
Buffered lay_out(const Axes& box, Index Axis::*stride, Index enough_bytes) {
  Buffered buffered{box, {}};
  Axes outer;
  for (const int i : order_by(box, stride)) {
    const Index size = box[i].size, tensor_stride = box[i].*stride;
    if (size == 1) continue;
    if (outer.empty() && buffered.run_bytes < enough_bytes && std::abs(tensor_stride) == buffered.run_bytes) {
      if (tensor_stride < 0) buffered.origin -= (size - 1) * tensor_stride;
      buffered.size_bytes = buffered.run_bytes *= size;
    } else {
      const Index pitch = (divide_up(buffered.size_bytes, kLineBytes) | 1) * kLineBytes;
      outer.push_back({size, tensor_stride, pitch});
      buffered.box[i].*stride = pitch;
      buffered.size_bytes = size * pitch;
    }
  }
  buffered.runs = enumerate(outer, {-buffered.origin, 0});
  return buffered;
}

// The lines of a tile's source, in the order that memory delivers fastest: several pages at a time.
std::vector<Index> lines_of(const Axes& tile) {
  const Index kPageBytes = TUNE(page, 1<<20), kPagesAtOnce = TUNE(pages, 8);
  const Buffered source = lay_out(tile, &Axis::source_stride, volume(tile));
  struct Piece {
    Index begin, end;
  };
  std::vector<Piece> pieces;
  for (const Offsets& run : source.runs) {
    for (Index at = 0; at < source.run_bytes; at += kPageBytes) {
      pieces.push_back({run.source + at, run.source + std::min(at + kPageBytes, source.run_bytes)});
    }
  }
  std::vector<Index> lines;
  for (std::size_t first = 0; first < pieces.size(); first += kPagesAtOnce) {
    const std::size_t last = std::min<std::size_t>(first + kPagesAtOnce, pieces.size());
    for (Index at = 0; at < std::min(kPageBytes, source.run_bytes); at += kLineBytes) {
      for (std::size_t i = first; i < last; ++i) {
        if (pieces[i].begin + at < pieces[i].end) lines.push_back(pieces[i].begin + at);
      }
    }
  }
  return lines;
}

}  // namespace

Workspace& Workspace::of_this_thread() {
  thread_local std::unique_ptr<Workspace> workspace;
  if (!workspace) {
    // The large buffers stay untouched, and so take no memory, until a copy needs them.
    workspace.reset(new Workspace);
    Unwritten& unwritten = workspace->unwritten;
    std::fill_n(unwritten.tail_ends, Unwritten::kSlots, nullptr);
    std::fill_n(unwritten.fragments, Unwritten::kFragments, Unwritten::Fragment{});
    unwritten.next_fragment = 0;
  }
  return *workspace;
}

Schedule::Schedule(const Axes& axes, const Kernels& kernels) : kernels_(kernels) {
  Tiling tiling = choose_tiling(axes);
  Axes &tile = tiling.tile, &strip = tiling.strip;
  tile_bytes_ = volume(tile);
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (tile[i].size == axes[i].size) continue;
    tile_loops_.push_back(loop_along(axes[i], tile[i].size));
    tile_count_ *= tile_loops_.back().count;
  }
  if (tiling.prefetches) prefetched_lines_ = lines_of(tile);
  prefetched_count_ = Index(prefetched_lines_.size());

  Index source_origin = 0;
  if (tiling.gathers) {
    Buffered gathered = lay_out(tile, &Axis::source_stride, 4 * kLineBytes);
    if (gathered.run_bytes >= kLineBytes && gathered.size_bytes <= Workspace::kGatheredBytes) {
      gathered_runs_ = std::move(gathered.runs);
      gathered_run_bytes_ = gathered.run_bytes;
      source_origin = gathered.origin;
      tile = gathered.box;
      for (std::size_t i = 0; i < axes.size(); ++i) strip[i].source_stride = tile[i].source_stride;
    }
  }
  place_strips(axes, tile, strip);
  for (PlacedStrip& placed : strips_) placed.offsets.source += source_origin;

  writing_ = tiling.writing;
  if (writing_ == Writing::kStaged || writing_ == Writing::kStreamed) {
    const Buffered staged = lay_out(strip, &Axis::destination_stride, volume(strip));
    const Index run_count = Index(staged.runs.size()), slot_count = (strips_.back().first_slot + 1) * run_count;
    if (staged.run_bytes >= kLineBytes && staged.size_bytes + 2 * kLineBytes <= Workspace::kStagedBytes &&
        slot_count <= Unwritten::kSlots) {
      for (const Offsets& run : staged.runs) staged_runs_.push_back({run.destination, run.source});
      for (PlacedStrip& placed : strips_) placed.first_slot *= run_count;
      staged_run_bytes_ = staged.run_bytes;
      staged_bytes_ = round_up(staged.size_bytes, kLineBytes) + kLineBytes;
      slot_count_ = slot_count;
      prefetched_lines_.resize(prefetched_count_ + staged.run_bytes / kLineBytes + 2);
      strip = staged.box;
    } else {
      writing_ = Writing::kDirect;
    }
  }
  kernel_.emplace(strip, kernels, writing_ == Writing::kLongStream);
  if (TUNE(debug, 0)) {
    for (std::size_t i = 0; i < axes.size(); ++i) std::printf("%ld/%ld/%ld(%ld) ", strip[i].size, tile[i].size, axes[i].size, axes[i].source_stride);
    std::printf("gather %ld x %ld, write %d: %ld x %ld, pf %ld\n", gathered_runs_.size(), gathered_run_bytes_, int(writing_), staged_runs_.size(), staged_run_bytes_, prefetched_lines_.size());
    std::fflush(stdout);
  }
}

// Strips that follow each other along the first axis that cuts the destination continue each other's runs, so they
// share slots. Here `first_slot` counts such groups.
void Schedule::place_strips(const Axes& whole, const Axes& tile, const Axes& strip) {
  std::vector<Loop> loops;
  Index count = 1, sharing = 0;
  for (std::size_t i = 0; i < tile.size(); ++i) {
    if (strip[i].size == whole[i].size) continue;
    loops.push_back(loop_along(tile[i], strip[i].size));
    count *= loops.back().count;
    if (!sharing) sharing = count;
  }
  Odometer odometer(loops, 0);
  for (Index i = 0; i < count; ++i) strips_.push_back({odometer.take(), sharing ? i / sharing : 0});
}

void Schedule::run(const Byte* source, Byte* destination, Index first, Index last, Workspace& workspace,
                   const CancelFlag& cancel) const {
  const Runs gathered{gathered_runs_.data(), Index(gathered_runs_.size()), gathered_run_bytes_};
  const Runs staged{staged_runs_.data(), Index(staged_runs_.size()), staged_run_bytes_};
  const Index lines_per_strip = divide_up(prefetched_count_, Index(strips_.size()));
  Lookahead ahead{};

  // A staged strip is written only after the next one has been made. Reading it back at once would wait for its own
  // stores, which queue behind the streamed ones.
  Byte *making = workspace.staged + kLineBytes, *made = making + staged_bytes_;
  Byte* made_destination = nullptr;
  Index made_slot = 0;
  const auto write_made = [&] {
    if (!made_destination) return;
    if (writing_ == Writing::kStaged) return kernels_.copy_runs(staged, made, made_destination);
    kernels_.stream_runs(staged, made, made_destination, workspace.unwritten, made_slot, ahead);
  };

  Odometer odometer(tile_loops_, first);
  Offsets next = odometer.take();
  for (Index i = first; i < last && !cancel.load(std::memory_order_relaxed); ++i) {
    const Byte* from = source + next.source;
    Byte* const to = destination + next.destination;
    next = odometer.take();
    ahead = {source + next.source, prefetched_lines_.data(), prefetched_lines_.data() + prefetched_count_};
    if (gathered.count) {
      kernels_.copy_runs(gathered, from, workspace.gathered);
      from = workspace.gathered;
    }
    for (const PlacedStrip& strip : strips_) {
      if (writing_ != Writing::kStreamed) {
        for (Index line = 0; line < lines_per_strip && ahead.next != ahead.end; ++line) {
          __builtin_prefetch(ahead.base + *ahead.next++, 0, 2);
        }
      }
      if (staged.count) {
        (*kernel_)(from + strip.offsets.source, making);
        write_made();
        std::swap(making, made);
        made_destination = to + strip.offsets.destination;
        made_slot = strip.first_slot;
      } else {
        (*kernel_)(from + strip.offsets.source, to + strip.offsets.destination);
      }
    }
  }
  write_made();
  if (writing_ == Writing::kStreamed || writing_ == Writing::kLongStream) {
    kernels_.finish_stream(workspace.unwritten, slot_count_);
  }
}

}  // namespace restride
