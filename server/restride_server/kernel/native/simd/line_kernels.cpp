// Compiled once for AVX2 and once for AVX-512 with its byte permutes, under the same rules as kernels.cpp.
#include "line_kernels.h"

#include "band.h"
#include "walk.h"
#if RESTRIDE_LANES == 2
#include "strips.h"
#endif

#define RESTRIDE_JOIN(a, b) a##b
#define RESTRIDE_TABLE(path) RESTRIDE_JOIN(path, _line_kernels)

namespace restride {
namespace {

#if RESTRIDE_LANES == 2
template <class Reader>
constexpr BandKernel kRunKernel = transpose_band<Reader, true>;
template <class Reader>
constexpr StripKernel kStripKernel = transpose_strip<Reader>;
#else
template <class Reader>
constexpr BandKernel kRunKernel = nullptr;
template <class Reader>
constexpr StripKernel kStripKernel = nullptr;
#endif

template <int kBytes, class Reader = PlainReader<kBytes>>
constexpr ReaderKernels kPlain = {transpose_band<Reader>, kRunKernel<Reader>, kStripKernel<Reader>,
                                  move_band<PlainReader<1>>, walk_run<PlainReader<1>>};

template <DType kSource, DType kTarget, class Reader = CastReader<kSource, kTarget>>
constexpr ReaderKernels kCasting = {transpose_band<Reader>, nullptr, kStripKernel<Reader>, move_band<Reader>,
                                    walk_run<Reader>};

const ReaderKernels* for_copy(Index width_bytes) {
  static constexpr ReaderKernels kTable[] = {kPlain<1>, kPlain<2>, kPlain<4>, kPlain<8>, kPlain<16>};
  return &kTable[width_bytes < kLaneBytes ? __builtin_ctzll(width_bytes) : 4];
}

constexpr bool is_common(DType type) { return type >= kFloat32 && type <= kFloat16; }

const ReaderKernels* for_cast(const Cast& cast) {
  static constexpr const ReaderKernels* kTable[3][3] = {
      {nullptr, &kCasting<kFloat32, kBFloat16>, &kCasting<kFloat32, kFloat16>},
      {&kCasting<kBFloat16, kFloat32>, nullptr, &kCasting<kBFloat16, kFloat16>},
      {&kCasting<kFloat16, kFloat32>, &kCasting<kFloat16, kBFloat16>, nullptr},
  };
  const bool has_kernels = !cast.is_affine && is_common(cast.source) && is_common(cast.target);
  return has_kernels ? kTable[cast.source - kFloat32][cast.target - kFloat32] : nullptr;
}

template <bool kShares>
WalkKernel permute_kernel(Index window_count) {
  static constexpr WalkKernel kTable[kMostWindows] = {permute<1, kShares>, permute<2, kShares>, permute<3, kShares>,
                                                      permute<4, kShares>, permute<5, kShares>, permute<6, kShares>};
  return kTable[window_count - 1];
}

template <DType kTarget>
constexpr WalkKernel kPermuteAndCast[kMostCastWindows] = {permute_and_cast<kTarget, 1>, permute_and_cast<kTarget, 2>,
                                                          permute_and_cast<kTarget, 3>, permute_and_cast<kTarget, 4>};

WalkKernel permute_and_cast_kernel(DType target, Index window_count) {
  static constexpr const WalkKernel* kTable[] = {kPermuteAndCast<kFloat32>, kPermuteAndCast<kBFloat16>,
                                                 kPermuteAndCast<kFloat16>};
  return is_common(target) && window_count <= kMostCastWindows ? kTable[target - kFloat32][window_count - 1] : nullptr;
}

}  // namespace

const LineKernels RESTRIDE_TABLE(RESTRIDE_PATH) = {
    kWindowBytes,
    RESTRIDE_LANES == 4 ? kMostWindows : 4,
    for_copy,
    for_cast,
    permute_kernel<false>,
    RESTRIDE_LANES == 4 ? nullptr : permute_kernel<RESTRIDE_LANES == 2>,
    permute_and_cast_kernel,
    write_part,
    finish,
};

}  // namespace restride
