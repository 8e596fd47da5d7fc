// What a build with JAXOPS_COUNTING has in place of a plain copy. counters.cc does the counting.
#pragma once

#include <cstring>

namespace emulator {

// One access of a lane to `from`, and one to `to`.
#ifdef JAXOPS_COUNTING
void move(void* to, const void* from, size_t bytes);
#else
inline void move(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
#endif

}  // namespace emulator
