#include "tests/emulator/instructions.h"

#include <immintrin.h>

#include <cmath>
#include <cstring>

namespace emulator {
namespace {

template <class T>
T& of(void* const* operands, int lane) {
  return *static_cast<T*>(operands[lane]);
}

int bits_in(Type type) { return type == Type::kE4M3 ? 8 : type <= Type::kBF16 ? 16 : 32; }

float as_float(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

// The `i`th element of a lane's registers.
float element(Type type, const uint32_t* words, int i) {
  const int size = bits_in(type);
  const uint32_t bits = words[i * size / 32] >> (i * size % 32);
  if (type == Type::kF16) return _cvtsh_ss(bits & 0xffff);
  if (type == Type::kBF16) return as_float(bits << 16);
  if (size == 32) return as_float(bits);
  const int exponent = bits >> 3 & 15, mantissa = bits & 7;
  if (exponent == 15 && mantissa == 7) return NAN;
  const float value = exponent ? std::ldexp(8.0f + mantissa, exponent - 10) : mantissa / 512.0f;
  return bits & 0x80 ? -value : value;
}

struct Factors {
  float a[16][16] = {}, b[16][16] = {};
  int depth;

  float result(int row, int column) const {
    float sum = 0.0f;
    for (int k = 0; k < depth; ++k) sum += a[row][k] * b[k][column];
    return sum;
  }
};

// m16n8k8 for TF32, and m16n8k16 for f16 and bf16.
Error mma(void* const* operands, Type type) {
  const int packed = 32 / bits_in(type);
  Factors f;
  f.depth = 8 * packed;
  for (int lane = 0; lane < 32; ++lane) {
    const Product& p = of<Product>(operands, lane);
    if (type == Type::kTF32 && (p.a[0] | p.a[1] | p.a[2] | p.a[3] | p.b[0] | p.b[1]) & 0x1fff) {
      return "a TF32 factor was not rounded";  // A chip would cut those bits off.
    }
    const int group = lane >> 2, first = lane % 4 * packed;
    for (int i = 0; i < 4 * packed; ++i) {
      const int word = i / packed;
      f.a[group + 8 * (word & 1)][first + i % packed + 4 * packed * (word >> 1)] =
          element(type, p.a, i);
      if (word < 2) f.b[first + i % packed + 4 * packed * word][group] = element(type, p.b, i);
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      of<Product>(operands, lane).d[i] +=
          f.result((lane >> 2) + 8 * (i >> 1), lane % 4 * 2 + (i & 1));
    }
  }
  return nullptr;
}

// 16x16x4 for f32, and 16x16x16 for the rest.
Error amd(void* const* operands, int lanes, Family family, Type type) {
  const int groups = lanes / 16;
  const bool replicated = family == Family::kWmma11;
  Factors f;
  f.depth = type == Type::kF32 ? 4 : 16;
  const int held = replicated ? f.depth : f.depth / groups;
  for (int lane = 0; lane < lanes; ++lane) {
    const Product &p = of<Product>(operands, lane), &twin = of<Product>(operands, lane % 16);
    if (replicated && (std::memcmp(p.a, twin.a, 32) || std::memcmp(p.b, twin.b, 32))) {
      return "gfx11's WMMA needs the same factors in both halves of the wave";
    }
    for (int i = 0; i < held; ++i) {
      const int k = replicated ? i : lane / 16 * held + i;
      f.a[lane % 16][k] = element(type, p.a, i);
      f.b[k][lane % 16] = element(type, p.b, i);
    }
  }
  const int results = 16 / groups;
  for (int lane = 0; lane < lanes; ++lane) {
    for (int i = 0; i < results; ++i) {
      const int row = replicated ? i * groups + lane / 16 : lane / 16 * results + i;
      of<Product>(operands, lane).d[i] += f.result(row, lane % 16);
    }
  }
  return nullptr;
}

}  // namespace

uint32_t nearest_e4m3(float x) {
  if (x != x) return 0x7f;
  if (std::fabs(x) > 448) fault("the vendors' FP8 conversions differ beyond 448");
  const auto value = value_of_e4m3;
  uint32_t code = 0;
  for (uint32_t bit = 64; bit > 0; bit /= 2) code += bit * (value(code + bit) <= std::fabs(x));
  const float middle = (value(code) + value(code + 1)) / 2;
  code += std::fabs(x) > middle || (std::fabs(x) == middle && code % 2);
  return code | std::signbit(x) << 7;
}

float value_of_e4m3(uint32_t code) { return element(Type::kE4M3, &code, 0); }

Error shuffle(void* const* operands, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) {
    Shuffle& s = of<Shuffle>(operands, lane);
    if (s.from < 0 || s.from >= lanes) return "a shuffle reads from outside the warp";
    s.result = of<Shuffle>(operands, s.from).value;
  }
  return nullptr;
}

Error ballot(void* const* votes, int lanes) {
  uint64_t all = 0;
  for (int lane = 0; lane < lanes; ++lane) all |= of<uint64_t>(votes, lane) << lane;
  for (int lane = 0; lane < lanes; ++lane) of<uint64_t>(votes, lane) = all;
  return nullptr;
}

Error sync_warp(void* const*, int) { return nullptr; }

// Lanes 8m to 8m + 7 give the rows of matrix m. A lane gets two neighbours from row `lane / 4`.
Error ldmatrix(void* const* operands, int lanes) {
  for (int lane = 0; lane < lanes; ++lane) {
    const MatrixLoad& load = of<MatrixLoad>(operands, lane);
    for (int matrix = 0; matrix < 4; ++matrix) {
      auto at = [&](int row, int column) -> uint32_t {
        if (load.transposed) std::swap(row, column);
        return of<MatrixLoad>(operands, 8 * matrix + row).row[column];
      };
      load.result[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
  return nullptr;
}

Error multiply(void* const* operands, int lanes) {
  const Product& first = of<Product>(operands, 0);
  if (first.family != Family::kMma) return amd(operands, lanes, first.family, first.type);
  return mma(operands, first.type);
}

}  // namespace emulator
