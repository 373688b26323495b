#include "walked.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "loops.h"
#include "patterns.h"

namespace restride {
namespace {

constexpr Index kMostPixelBytes = 128, kMostSharingRuns = 32;
constexpr Index kLeastRunBytes = 1024;
// The prefetch is one tile ahead, which must be longer than the memory takes to answer.
constexpr Index kLeastTileBytes = 16 << 10, kMostTileBytes = 64 << 10;
constexpr Index kLinesPerPattern = 64;  // Enough to pay for loading it into registers.

bool bypasses_cache(const LineCopy& copy, Index least_bytes, const Machine& machine) {
  return machine.may_bypass_cache(copy.bytes(), least_bytes) && !machine.prefers_cached_runs();
}

// The destination's runs. Each is `along.size` pixels.
struct PixelRuns {
  Index pixel_bytes, grain_bytes;
  Axis along;
  Axes inside, others;  // The axes in a pixel, and those between runs.
  Axes inside_factors, other_factors;

  Index bytes() const { return along.size * pixel_bytes; }
  // Whether the runs along one of `others` read the same lines.
  bool share_source(const Axis& axis) const {
    return axis.source_stride != 0 && std::abs(axis.source_stride) < along.source_stride;
  }
  Index sharing_count() const {
    Index count = 1;
    for (const Axis& axis : others) count *= share_source(axis) ? axis.size : 1;
    return count;
  }
};

class WalkedSchedule : public Schedule {
 public:
  WalkedSchedule(const LineCopy& copy, const PixelRuns& runs, std::optional<Patterns> patterns, WalkKernel kernel,
                 const Machine& machine);

  bool run(const Task& task) const override;

 private:
  struct Progress {
    LineWriter& writer;
    Walk walk;
    const Byte* source_end;
    Factors spread;  // Those that the workspace's tables hold.
  };

  void plan_prefetching(const Axes& sharing);
  void find_factors(Factors factors, Progress& progress, Workspace& workspace) const;
  void write_chunk(Index chunk, const Byte* source, Byte* destination, Progress& progress) const;
  void write_lines(Index at, Index count, const Byte* source, Byte* to, Progress& progress) const;
  void make_line(Index at, const Byte* source, Byte* line, Progress& progress) const;

  Index source_offset_of(Index at) const { return at / runs_.pixel_bytes * runs_.along.source_stride; }

  const LineCopy copy_;
  const PixelRuns runs_;
  const std::optional<Patterns> patterns_;
  const WalkKernel kernel_;
  const LineKernels& kernels_;
  const bool is_nontemporal_;
  Index period_, chunk_lines_, chunk_count_, source_end_, reach_bytes_;
  std::vector<Offsets> sharing_, sharing_factors_, pixel_factors_;
  std::vector<Loop> loops_, factor_loops_;
  std::vector<Index> prefetched_;
};

WalkedSchedule::WalkedSchedule(const LineCopy& copy, const PixelRuns& runs, std::optional<Patterns> patterns,
                               WalkKernel kernel, const Machine& machine)
    : copy_(copy),
      runs_(runs),
      patterns_(std::move(patterns)),
      kernel_(kernel),
      kernels_(*machine.line_kernels),
      is_nontemporal_(bypasses_cache(copy, kNonTemporalLineBytes, machine)) {
  Axes sharing, sharing_factors;
  for (std::size_t i = 0; i < runs.others.size(); ++i) {
    const Axis &axis = runs.others[i], &factors = runs.other_factors[i];
    if (runs.share_source(axis)) {
      sharing.push_back(axis), sharing_factors.push_back(factors);
    } else {
      loops_.push_back(loop_along(axis, 1)), factor_loops_.push_back(loop_along(factors, 1));
    }
  }
  sharing_ = enumerate(sharing);
  sharing_factors_ = enumerate(sharing_factors);
  pixel_factors_ = enumerate(runs.inside_factors);
  if (std::all_of(pixel_factors_.begin(), pixel_factors_.end(),
                  [](const Offsets& offsets) { return offsets.source == 0 && offsets.destination == 0; })) {
    pixel_factors_.clear();
  }

  period_ = runs.pixel_bytes / std::gcd(runs.pixel_bytes, kLineBytes);
  const Index lines = divide_up(runs.bytes(), kLineBytes);
  const Index bytes_per_line = kLineBytes * volume(sharing);
  const Index wanted_lines =
      std::clamp(kLinesPerPattern * period_, kLeastTileBytes / bytes_per_line, kMostTileBytes / bytes_per_line);
  chunk_lines_ = round_up(divide_up(lines, std::max<Index>(1, lines / wanted_lines)), period_);
  chunk_count_ = divide_up(lines, chunk_lines_);
  tile_count_ = chunk_count_ * volume(runs.others) / volume(sharing);
  tile_bytes_ = chunk_lines_ * kLineBytes * volume(sharing);

  source_end_ = copy.source_width_bytes;
  for (const Axis& axis : copy.axes) source_end_ += (axis.size - 1) * std::max<Index>(axis.source_stride, 0);
  reach_bytes_ = patterns_ ? patterns_->reach_bytes() : 0;
  plan_prefetching(sharing);
}

// Lists the lines that a tile reads, from each stream in turn.
void WalkedSchedule::plan_prefetching(const Axes& sharing) {
  Axes axes = runs_.inside;
  axes.insert(axes.end(), sharing.begin(), sharing.end());
  std::vector<Index> starts, streams;
  for (const Offsets& offsets : enumerate(axes)) starts.push_back(offsets.source);
  std::sort(starts.begin(), starts.end());
  for (const Index start : starts) {
    if (streams.empty() || start >= streams.back() + std::max(kLineBytes, runs_.along.source_stride)) {
      streams.push_back(start);
    }
  }
  for (Index at = 0; at < source_offset_of(chunk_lines_ * kLineBytes); at += kLineBytes) {
    for (const Index stream : streams) prefetched_.push_back(stream + at);
  }
}

void WalkedSchedule::find_factors(Factors factors, Progress& progress, Workspace& workspace) const {
  if (factors.scale == progress.spread.scale && factors.shift == progress.spread.shift) return;
  progress.spread = factors;
  const Index count = pixel_factors_.empty() ? 1 : Index(pixel_factors_.size()) + kLineBytes;
  for (Index i = 0; i < count; ++i) {
    const Factors element = pixel_factors_.empty() ? factors : factors + pixel_factors_[i % pixel_factors_.size()];
    std::memcpy(workspace.scales + i, element.scale, sizeof(float));
    std::memcpy(workspace.shifts + i, element.shift, sizeof(float));
  }
}

void WalkedSchedule::write_lines(Index at, Index count, const Byte* source, Byte* to, Progress& progress) const {
  Walk& walk = progress.walk;
  walk.line_count = count;
  if (patterns_) walk.pattern = &patterns_->at(at % runs_.pixel_bytes);
  kernel_(walk, source + source_offset_of(at), to, progress.writer.state.cast);
  walk.prefetch = walk.prefetch_end;
}

// Makes the line's worth of a run that starts at `at`, even if its windows pass the source's end.
void WalkedSchedule::make_line(Index at, const Byte* source, Byte* line, Progress& progress) const {
  Walk walk = progress.walk;
  walk.line_count = 1;
  walk.is_nontemporal = false;
  walk.prefetch = walk.prefetch_end;
  source += source_offset_of(at);
  if (patterns_) walk.pattern = &patterns_->at(at % runs_.pixel_bytes);
  if (progress.source_end - source >= reach_bytes_) return kernel_(walk, source, line, progress.writer.state.cast);

  const Index window_bytes = kernels_.window_bytes;
  Byte windows[kMostWindows * kLineBytes] = {};
  Index window_offsets[kMostWindows];
  LinePattern pattern = *walk.pattern;
  for (std::size_t i = 0; i < patterns_->window_offsets().size(); ++i) {
    window_offsets[i] = Index(i) * kLineBytes;
    for (Index part = 0; part < kLineBytes / window_bytes; ++part) {
      const Index offset = walk.window_offsets[i] + walk.pattern->part_offsets[part];
      const Index size_bytes = std::min(window_bytes, progress.source_end - source - offset);
      pattern.part_offsets[part] = part * window_bytes;
      if (size_bytes > 0) std::memcpy(windows + window_offsets[i] + part * window_bytes, source + offset, size_bytes);
    }
  }
  walk.pattern = &pattern;
  walk.window_offsets = window_offsets;
  kernel_(walk, windows, line, progress.writer.state.cast);
}

// Chunks are counted in the run's whole lines. The first and the last also take the bytes outside those.
void WalkedSchedule::write_chunk(Index chunk, const Byte* source, Byte* destination, Progress& progress) const {
  Index head_bytes = Index(-reinterpret_cast<std::uintptr_t>(destination) % kLineBytes);
  const bool can_align = head_bytes % runs_.grain_bytes == 0;
  if (!can_align) head_bytes = 0;
  progress.walk.is_nontemporal = is_nontemporal_ && can_align;

  const Index run_bytes = runs_.bytes(), lines_end = run_bytes - (run_bytes - head_bytes) % kLineBytes;
  const Index begin = std::min(head_bytes + chunk * chunk_lines_ * kLineBytes, lines_end);
  const Index end = std::min(begin + chunk_lines_ * kLineBytes, lines_end);
  Index safe_end = end;
  while (safe_end > begin && progress.source_end - source - source_offset_of(safe_end - kLineBytes) < reach_bytes_) {
    safe_end -= kLineBytes;
  }
  write_lines(begin, (safe_end - begin) / kLineBytes, source, destination + begin, progress);
  for (Index at = safe_end; at < end; at += kLineBytes) make_line(at, source, destination + at, progress);

  alignas(kLineBytes) Byte line[2 * kLineBytes];
  if (chunk == 0 && head_bytes) {
    make_line(0, source, line, progress);
    kernels_.write_part(progress.writer.state, line, destination, head_bytes);
  }
  if (const Index tail_bytes = run_bytes - lines_end; chunk == chunk_count_ - 1 && tail_bytes) {
    make_line(run_bytes - kLineBytes, source, line, progress);
    kernels_.write_part(progress.writer.state, line + kLineBytes - tail_bytes, destination + lines_end, tail_bytes);
  }
}

bool WalkedSchedule::run(const Task& task) const {
  LineWriter writer(copy_, kernels_, task.workspace);
  Progress progress{writer, {}, task.source + source_end_, {}};
  Walk& walk = progress.walk;
  walk.period = period_;
  walk.period_offset = source_offset_of(period_ * kLineBytes);
  if (patterns_) walk.window_offsets = patterns_->window_offsets().data();
  const float identity[] = {1, 0};
  const bool has_factors = !copy_.factors.empty();
  walk.scale = has_factors ? task.workspace.scales : identity;
  walk.shift = has_factors ? task.workspace.shifts : identity + 1;
  walk.has_uniform_factors = pixel_factors_.empty();

  const Index chunk_offset = source_offset_of(chunk_lines_ * kLineBytes), run_count = Index(sharing_.size());
  const Index prefetch_count = Index(prefetched_.size()), prefetch_share = divide_up(prefetch_count, run_count);
  Odometer odometer(loops_, task.first_tile / chunk_count_),
      factor_odometer(factor_loops_, task.first_tile / chunk_count_);
  for (Index tile = task.first_tile, chunk = tile % chunk_count_; tile < task.end_tile; chunk = 0) {
    const Offsets origin = odometer.offsets();
    const Factors factors = task.factors + factor_odometer.offsets();
    odometer.advance();
    factor_odometer.advance();
    const Index next_origin = odometer.offsets().source;
    for (; chunk < chunk_count_ && tile < task.end_tile; ++chunk, ++tile) {
      if (task.is_cancelled() || writer.is_refused()) return !writer.is_refused();
      walk.prefetch_source =
          task.source + (chunk + 1 < chunk_count_ ? origin.source + (chunk + 1) * chunk_offset : next_origin);
      for (Index i = 0; i < run_count; ++i) {
        walk.prefetch = prefetched_.data() + std::min(i * prefetch_share, prefetch_count);
        walk.prefetch_end = prefetched_.data() + std::min((i + 1) * prefetch_share, prefetch_count);
        if (has_factors) find_factors(factors + sharing_factors_[i], progress, task.workspace);
        write_chunk(chunk, task.source + origin.source + sharing_[i].source,
                    task.destination + origin.destination + sharing_[i].destination, progress);
      }
    }
  }
  return !writer.is_refused();
}

// The runs along the first long axis, if the axes before it make a small, dense pixel.
std::optional<PixelRuns> runs_of(const LineCopy& copy) {
  const Axes factors = copy.factors.empty() ? Axes(copy.axes.size(), {1, 0, 0}) : copy.factors;
  PixelRuns runs{};
  runs.pixel_bytes = copy.width_bytes;
  runs.grain_bytes = std::gcd(copy.width_bytes, Index{8});
  for (std::size_t i = 0; i < copy.axes.size(); ++i) {
    const Axis& axis = copy.axes[i];
    if (axis.destination_stride != runs.pixel_bytes || runs.pixel_bytes > kMostPixelBytes) return {};
    if (axis.size * runs.pixel_bytes < kLeastRunBytes) {
      runs.pixel_bytes *= axis.size;
      continue;
    }
    if (axis.source_stride <= 0) return {};
    if (factors[i].source_stride || factors[i].destination_stride) return {};
    runs.along = axis;
    runs.inside.assign(copy.axes.begin(), copy.axes.begin() + i);
    runs.others.assign(copy.axes.begin() + i + 1, copy.axes.end());
    runs.inside_factors.assign(factors.begin(), factors.begin() + i);
    runs.other_factors.assign(factors.begin() + i + 1, factors.end());
    const Index sharing_count = runs.sharing_count();
    // Far-apart pixels are prefetched with all that lies between them, which the tile should then use.
    const Index used_bytes = sharing_count * volume(runs.inside) * copy.source_width_bytes;
    const bool is_dense = axis.source_stride <= std::max(kLineBytes, used_bytes);
    return is_dense && sharing_count <= kMostSharingRuns ? std::optional(runs) : std::nullopt;
  }
  return {};
}

// Each element is a run, whose pixels are single numbers.
std::unique_ptr<Schedule> contiguous_runs(const LineCopy& copy, const Machine& machine) {
  const LineKernels& kernels = *machine.line_kernels;
  const ReaderKernels* reader = copy.cast ? kernels.for_cast(*copy.cast) : kernels.for_copy(copy.width_bytes);
  if (!reader || (!copy.cast && !bypasses_cache(copy, kNonTemporalBytes, machine))) return nullptr;
  PixelRuns runs{};
  runs.grain_bytes = runs.pixel_bytes = copy.cast ? kFormats[copy.cast->target].width_bytes : 1;
  const Index count = copy.width_bytes / runs.pixel_bytes;
  runs.along = {count, copy.source_width_bytes / count, runs.pixel_bytes};
  runs.others = copy.axes;
  runs.other_factors = Axes(copy.axes.size(), {1, 0, 0});
  if (runs.sharing_count() > kMostSharingRuns) return nullptr;
  return std::make_unique<WalkedSchedule>(copy, runs, std::nullopt, reader->run, machine);
}

}  // namespace

std::unique_ptr<Schedule> walked_schedule(const LineCopy& copy, const Machine& machine) {
  const LineKernels& kernels = *machine.line_kernels;
  if (copy.width_bytes >= kLongRunBytes) return contiguous_runs(copy, machine);
  if (copy.cast && copy.cast->source != kUint8) return nullptr;
  const std::optional<PixelRuns> runs = runs_of(copy);
  if (!runs || copy.width_bytes >= kLineBytes) return nullptr;
  // Windows that hold one pixel each cost a load and a shuffle per pixel. A transpose shares those among the runs.
  const bool can_transpose = !copy.cast && runs->sharing_count() > 1 && (kLaneBytes / 2) % runs->pixel_bytes == 0;
  if (can_transpose && runs->along.source_stride > kernels.window_bytes) return nullptr;

  Pixels pixels{{}, runs->along.source_stride, runs->grain_bytes};
  for (const Offsets& element : enumerate(runs->inside)) {
    for (Index byte = 0; byte < copy.width_bytes; ++byte) {
      pixels.sources.push_back(byte < copy.source_width_bytes ? std::optional(element.source + byte) : std::nullopt);
    }
  }
  std::optional<Patterns> patterns =
      Patterns::of(pixels, kernels.window_bytes, kernels.window_bytes, kernels.most_windows);
  if (!patterns) return nullptr;
  const Index windows = Index(patterns->window_offsets().size());
  WalkKernel kernel = copy.cast ? kernels.permute_and_cast(copy.cast->target, windows) : kernels.permute(windows);
  if (!copy.cast && kernels.permute_shared) {
    if (auto shared = Patterns::of(pixels, kernels.window_bytes, 2 * kernels.window_bytes, windows)) {
      patterns.emplace(std::move(*shared));
      kernel = kernels.permute_shared(windows);
    }
  }
  if (!kernel) return nullptr;
  return std::make_unique<WalkedSchedule>(copy, *runs, std::move(patterns), kernel, machine);
}

}  // namespace restride
