// The test of a device before its first use. Only hardware can prove a fragment's layout.
//
// One warp multiplies small integers, which every type holds exactly, through each way to load a
// fragment and through a chained product, and compares the sums with integer arithmetic.
#include <stdexcept>

#include "ffi/gpu/launch.h"
#include "ffi/gpu/tile.h"

namespace jaxops::gpu {
namespace {

constexpr int kDepth = 32;

// From -2 to 2, and with no symmetry that could hide a swap.
JAXOPS_DEVICE int factor(int which, int line, int depth) {
  return (((which * kSide + line) * kDepth + depth + 1) * 2654435761u >> 13) % 5 - 2;
}

JAXOPS_DEVICE int product(int row, int column) {
  int sum = 0;
  JAXOPS_ROLLED
  for (int k = 0; k < kDepth; ++k) sum += factor(0, row, k) * factor(1, column, k);
  return sum;
}

JAXOPS_DEVICE int chained(int row, int column) {
  int sum = 0;
  JAXOPS_ROLLED
  for (int k = 0; k < kSide; ++k) sum += product(row, k) * factor(1, column, k);
  return sum;
}

template <class T>
JAXOPS_DEVICE T element(int value) {
  const float x[] = {static_cast<float>(value), 0.0f};
  if constexpr (sizeof(T) == 1) {
    return {static_cast<uint8_t>((value < 0) << 7 |
                                 (value ? 0x30 + 8 * (value < 0 ? -value : value) : 0))};
  } else if constexpr (sizeof(T) == 2) {
    return {static_cast<uint16_t>(narrow<T>(x))};
  } else {
    return {x[0]};
  }
}

template <class T>
struct CheckKernel {
  static constexpr int kThreads = kWarp, kBlocks = 1, kBytesEach = 4096;
  float* mismatches;

  template <bool kAlongDepth>
  static JAXOPS_DEVICE auto filled(int which) {
    using Factor = FactorTile<T, kSide, kDepth, kAlongDepth>;
    static_assert(Factor::kBytes <= kBytesEach);
    const Factor tile{{shared_memory() + which * kBytesEach}};
    sync_warp();
    JAXOPS_ROLLED
    for (int i = lane(); i < kSide * kDepth; i += kWarp) {
      *const_cast<T*>(tile.at(i % kSide, i / kSide)) =
          element<T>(factor(which, i % kSide, i / kSide));
    }
    sync_warp();
    return tile;
  }

  // It reads the sums back as the kernels do.
  template <class Expected>
  JAXOPS_DEVICE void compare(const Sums<T> (&sums)[1][1], const Expected& expected) const {
    sync_warp();
    write_out<T>(sums, kSide, kSide, [&](int row, int column, auto x) {
      JAXOPS_EACH(i, kPerChunk<T>) {
        if (x[i] != expected(row, column + i)) atomic_add(mismatches, 1.0f);
      }
    });
  }

  template <bool kAlongDepth>
  JAXOPS_DEVICE void check() const {
    const auto left = filled<kAlongDepth>(0), right = filled<kAlongDepth>(1);
    Sums<T> sums[1][1] = {};
    multiply<T, kDepth>(sums, left, 0, right, 0);
    compare(sums, [](int row, int column) { return product(row, column); });
    if constexpr (sizeof(T) > 1) {
      Sums<T> again[1][1] = {};
      multiply<T>(again, sums, right);
      compare(again, [](int row, int column) { return chained(row, column); });
    }
  }

  JAXOPS_DEVICE void operator()(Index) const {
    if (threads() != kWarp) return atomic_add(mismatches, 1.0f);
    check<true>();
    check<false>();
  }
};

template <class T>
bool is_right(const Context& context, float* mismatches) {
  using Kernel = CheckKernel<T>;
  const auto stream = static_cast<Stream>(context.stream());
  float count;
  context.zero({reinterpret_cast<char*>(mismatches), sizeof count});
  launch(context, Kernel{mismatches}, 1, context.warp_size(), 2 * Kernel::kBytesEach);
  throw_if_failed(JAXOPS_GPU(MemcpyAsync)(&count, mismatches, sizeof count,
                                          JAXOPS_GPU(MemcpyDeviceToHost), stream));
  throw_if_failed(JAXOPS_GPU(StreamSynchronize)(stream));
  return count == 0.0f;
}

// Undoes a step of the set-up, however the check ends.
template <class Undo>
struct Finally {
  Undo undo;
  ~Finally() { static_cast<void>(undo()); }
};
template <class Undo>
Finally(Undo) -> Finally<Undo>;

std::string wrong_types(int device) {
  int previous;
  throw_if_failed(JAXOPS_GPU(GetDevice)(&previous));
  throw_if_failed(JAXOPS_GPU(SetDevice)(device));
  const Finally restore{[&] { return JAXOPS_GPU(SetDevice)(previous); }};
  Stream stream;
  throw_if_failed(JAXOPS_GPU(StreamCreateWithFlags)(&stream, JAXOPS_GPU(StreamNonBlocking)));
  const Finally destroy{[&] { return JAXOPS_GPU(StreamDestroy)(stream); }};
  void* memory;
  throw_if_failed(JAXOPS_GPU(Malloc)(&memory, sizeof(float)));
  const Finally release{[&] { return JAXOPS_GPU(Free)(memory); }};

  const Context context(stream, {}, true);
  std::string names;
  auto check = [&](auto element, const char* name) {
    if (is_right<decltype(element)>(context, static_cast<float*>(memory))) return;
    names += (names.empty() ? "" : ", ") + std::string(name);
  };
  check(F16{}, "f16");
  check(BF16{}, "bf16");
  check(std::conditional_t<kIsNvidia, TF32, float>{}, "f32 at default precision");
  check(float{}, "f32");
  check(E4M3{}, "e4m3");
  return names;
}

}  // namespace

std::string check_device(int device) {
  try {
    const std::string names = wrong_types(device);
    return names.empty() ? "" : "a known matrix product came out wrong in " + names;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace jaxops::gpu
