#include "nonfinite.h"

#include <cmath>
#include <cstring>

namespace restride {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

using Code = std::uint64_t;

Code sign_bit(const Format& format) { return Code{1} << (8 * format.width_bytes - 1); }

// `payload` is aligned to the left. Without one, the NaN is the usual quiet one.
Code nan_code(const Format& format, Code payload) {
  if (!format.has_infinity) return format.largest_code + 1;
  const Code mantissa = payload >> (64 - format.mantissa_bits);
  return format.largest_code + 1 + (mantissa ? mantissa : Code{1} << (format.mantissa_bits - 1));
}

}  // namespace

bool cast_nonfinite(const Cast& cast, const Byte* from, float value, Byte* to) {
  const Format &source = kFormats[cast.source], &target = kFormats[cast.target];
  Code bits = 0;
  std::memcpy(&bits, from, source.width_bytes);
  const bool is_finite = cast.source >= kTargetCount || (bits & ~sign_bit(source)) <= source.largest_code;
  const bool overflows = is_finite || (std::isinf(value) && !target.has_infinity);

  Code code = target.largest_code + 1;
  if (std::isnan(value)) {
    const bool has_payload = source.has_infinity && !cast.is_affine;
    code = nan_code(target, has_payload ? bits << (64 - source.mantissa_bits) : 0);
  } else if (overflows && cast.overflow == Overflow::kSaturate) {
    code = target.largest_code;
  }
  if (std::signbit(value)) code |= sign_bit(target);
  std::memcpy(to, &code, target.width_bytes);
  return overflows && cast.overflow == Overflow::kRefuse;
}

}  // namespace restride
