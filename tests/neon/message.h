// A call on its way to the Arm process: this header, the checked op, and each buffer after its
// Span. The results come back in order. Both machines lay the ops' structs out alike.
#pragma once

#include <cstdint>
#include <cstdio>
#include <stdexcept>

#include "ffi/list.h"

struct Header {
  char kernel[64];
  uint64_t op_bytes, operands, results;
};

struct Span {
  uint64_t address, bytes;
};

inline void put(const void* data, size_t bytes, FILE* file) {
  if (fwrite(data, 1, bytes, file) != bytes) throw std::runtime_error("the other process ended");
}

inline void get(void* data, size_t bytes, FILE* file) {
  if (fread(data, 1, bytes, file) != bytes) throw std::runtime_error("the other process ended");
}
