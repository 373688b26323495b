#include "patterns.h"

#include <algorithm>
#include <cstring>

namespace restride {

std::optional<Patterns> Patterns::of(const Pixels& pixels, Index window_bytes, Index part_bytes, Index most_windows) {
  const Index pixel_bytes = Index(pixels.sources.size()), grain = pixels.grain_bytes;
  // Of a byte of the run, from the origin of the run's first pixel.
  const auto source_of = [&](Index byte) -> std::optional<Index> {
    const std::optional<Index>& inside = pixels.sources[byte % pixel_bytes];
    if (!inside) return {};
    return byte / pixel_bytes * pixels.source_stride + *inside;
  };

  // The same windows serve every phase. The last one reaches furthest.
  std::vector<Index> needed;
  for (Index byte = 0; byte < pixel_bytes - grain + part_bytes; ++byte) {
    if (const auto source = source_of(byte)) needed.push_back(*source);
  }
  std::sort(needed.begin(), needed.end());
  Patterns result;
  std::vector<Index>& windows = result.window_offsets_;
  for (const Index source : needed) {
    if (windows.empty() || source >= windows.back() + window_bytes) windows.push_back(source);
  }
  if (Index(windows.size()) > most_windows) return {};

  result.grain_bytes_ = grain;
  result.patterns_.resize(pixel_bytes / grain);
  for (Index phase = 0; phase < pixel_bytes; phase += grain) {
    LinePattern& pattern = result.patterns_[phase / grain];
    std::memset(pattern.indices, 0x80, sizeof pattern.indices);
    for (Index first = 0; first < kLineBytes; first += part_bytes) {
      const Index part_offset = (phase + first) / pixel_bytes * pixels.source_stride;
      std::fill_n(pattern.part_offsets + first / window_bytes, part_bytes / window_bytes, part_offset);
      result.reach_bytes_ = std::max(result.reach_bytes_, part_offset + windows.back() + window_bytes);
      for (Index byte = first; byte < first + part_bytes; ++byte) {
        const auto source = source_of(phase + byte);
        if (!source) continue;
        const auto window = std::upper_bound(windows.begin(), windows.end(), *source - part_offset) - 1;
        pattern.indices[window - windows.begin()][byte] = Byte(*source - part_offset - *window);
      }
    }
    pattern.phase_elements = phase / grain;
    pattern.next = &result.at((phase + kLineBytes) % pixel_bytes);
    pattern.next_offset = (phase + kLineBytes) / pixel_bytes * pixels.source_stride;
  }
  return result;
}

}  // namespace restride
