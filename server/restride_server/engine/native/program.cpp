#include "program.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "bounds.h"

namespace restride {
namespace {

void require(std::vector<Index>& needs, Index index, Index size_bytes) {
  if (index < 0 || index > (1 << 24)) throw std::invalid_argument("a buffer's index is out of range");
  if (Index(needs.size()) <= index) needs.resize(index + 1);
  needs[index] = std::max(needs[index], size_bytes);
}

void check_sizes(const std::vector<Index>& needs, const std::vector<Span>& given, const std::string& kind) {
  if (given.size() < needs.size()) throw std::invalid_argument("the plan needs more " + kind + "s than were given");
  for (std::size_t i = 0; i < needs.size(); ++i) {
    if (given[i].size_bytes < needs[i]) throw std::invalid_argument("a copy leaves " + kind + " " + std::to_string(i));
  }
}

void walk(const Axis* axis, const Axis* end, Index width, const Byte* source, Byte* destination) {
  if (axis == end) return void(std::memcpy(destination, source, width));
  for (Index i = 0; i < axis->size; ++i) {
    walk(axis + 1, end, width, source + i * axis->source_stride, destination + i * axis->destination_stride);
  }
}

}  // namespace

void Program::add(Copy& copy) {
  const Reach reach = reach_of(copy);
  if (reach.moved_bytes == 0) return;
  moved_bytes_ = std::max(moved_bytes_, reach.moved_bytes);
  if (copy.source.kind == BufferKind::kInput) require(input_bytes_, copy.source.index, reach.source_bytes);
  if (copy.source.kind == BufferKind::kScratch) scratch_bytes_ = std::max(scratch_bytes_, reach.source_bytes);
  if (copy.source.kind == BufferKind::kConstant) {
    if (reach.source_bytes > Index(copy.constant.size())) throw std::invalid_argument("a copy leaves its constant");
    copy.source.offset_bytes += constants_.size();
    constants_ += copy.constant;
  }
  if (copy.destination.kind == BufferKind::kOutput) require(output_bytes_, copy.destination.index, reach.destination_bytes);
  else scratch_bytes_ = std::max(scratch_bytes_, reach.destination_bytes);
  auto& axes = copy.axes;
  while (!axes.empty() && axes.back().source_stride == copy.width_bytes && axes.back().destination_stride == copy.width_bytes) {
    copy.width_bytes *= axes.back().size;
    axes.pop_back();
  }
  copies_.push_back(copy);
}

void Program::check(const std::vector<Span>& inputs, const std::vector<Span>& outputs) const {
  check_sizes(input_bytes_, inputs, "input");
  check_sizes(output_bytes_, outputs, "output");
}

void Program::run(const std::vector<Span>& inputs, const std::vector<Span>& outputs, const CancelFlag* cancel) const {
  std::unique_ptr<Byte[]> scratch(scratch_bytes_ ? new Byte[scratch_bytes_] : nullptr);
  auto address = [&](const Origin& origin) {
    return origin.offset_bytes + (origin.kind == BufferKind::kInput     ? inputs[origin.index].data
                                  : origin.kind == BufferKind::kOutput  ? outputs[origin.index].data
                                  : origin.kind == BufferKind::kScratch ? scratch.get()
                                                                        : (Byte*)constants_.data());
  };
  for (const Copy& copy : copies_) {
    if (cancel && *cancel) return;
    walk(copy.axes.data(), copy.axes.data() + copy.axes.size(), copy.width_bytes, address(copy.source), address(copy.destination));
  }
}

}  // namespace restride
