// Quantised kernels for any processor. A step is two 16-bit multiplications and additions.
#include "cpu/simd/int_table.hpp"
#include "cpu/simd/portable/portable.hpp"

namespace slantile::cpu {
namespace {

struct PortableInt : Portable {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Halved = uint8_t __attribute__((vector_size(8)));
  using Bytes = int8_t __attribute__((vector_size(16)));
  using Wrapping = uint16_t __attribute__((vector_size(16)));
  static constexpr int kIntMr = 2;
  static constexpr int kIntNrVectors = 4;
  static constexpr int kIntGemvRows = 1;
  static constexpr int kIntGemvPasses = 2;
  static constexpr int kIntGemvAcc = 4;
  static constexpr bool kAcc16 = true;

  static Ints dot(Ints acc, Ints u, Ints s) {
    const auto low = cast<Wrapping>(cast<Shorts>(cast<Wrapping>(s) << 8) >> 8);
    const auto high = cast<Wrapping>(cast<Shorts>(s) >> 8);
    const auto weights = cast<Wrapping>(u);
    return cast<Ints>(cast<Wrapping>(acc) + (weights & 0xff) * low + (weights >> 8) * high);
  }
  static Ints total(Ints acc) { return (((acc & 0xffff) ^ 0x8000) - 0x8000) + (acc >> 16); }

  [[gnu::noinline]] static Ints lookup(const int8_t* table, Ints indices) {
    auto bytes = cast<Bytes>(indices);
    for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
    return cast<Ints>(bytes);
  }
  static Ints load_bytes(const std::byte* from) {
    Ints lanes{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = static_cast<int32_t>(from[lane]);
    return lanes;
  }

  static Ints round(Vec v) { return cast<Ints>(v + 0x1.8p23F) - cast<int32_t>(0x1.8p23F); }
  static Ints narrow(Ints a, Ints b, Ints c, Ints d) {
    const Ints all[4] = {a, b, c, d};
    Bytes bytes{};
    for (int i = 0; i < 16; ++i) {
      bytes[i] = static_cast<int8_t>(greater(lesser(all[i / kLanes][i % kLanes], 127), -128));
    }
    return cast<Ints>(bytes);
  }

  static int32_t largest(Ints v) { return greater(greater(v[0], v[1]), greater(v[2], v[3])); }
};

}  // namespace

extern constinit const QuantKernels kPortableQuantKernels = quant_kernels_over<PortableInt>();

}  // namespace slantile::cpu
