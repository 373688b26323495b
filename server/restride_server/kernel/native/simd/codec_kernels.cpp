// Compiled once for each instruction set, under the same rules as kernels.cpp.
#include "codec_kernels.h"

#include "decoder.h"
#include "encoders.h"

#define RESTRIDE_JOIN(a, b) a##b
#define RESTRIDE_TABLE(path) RESTRIDE_JOIN(path, _codec_kernels)

namespace restride {

const CodecKernels RESTRIDE_TABLE(RESTRIDE_PATH) = {encode_rows, decode_rows, kHasFastShuffle ? fill_tables : nullptr};

}  // namespace restride
