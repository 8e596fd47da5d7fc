// The instructions that a warp runs together, as their vendors describe them. Nothing here comes
// from ffi/gpu/fragments.h, which these are to test.
#pragma once

#include "tests/emulator/machine.h"

namespace emulator {

struct Shuffle {
  float value;
  int from;
  float result;
};
uint32_t nearest_e4m3(float x);
float value_of_e4m3(uint32_t code);

Error shuffle(void* const* operands, int lanes);

Error ballot(void* const* votes, int lanes);
Error sync_warp(void* const* operands, int lanes);

// `ldmatrix.x4`.
struct MatrixLoad {
  uint16_t row[8];
  bool transposed;
  uint32_t* result;
};
Error ldmatrix(void* const* operands, int lanes);

enum class Family { kMma, kMfma, kWmma11, kWmma12 };
enum class Type { kF16, kBF16, kTF32, kF32, kE4M3 };

// d += a b
struct Product {
  Family family;
  Type type;
  float* d;
  const uint32_t *a, *b;
};
Error multiply(void* const* operands, int lanes);

}  // namespace emulator
