// The test of a device before its first use. Only hardware can prove a fragment's layout.
//
// One warp multiplies small integers, which every type holds exactly, in each way that the kernels
// do, and compares the sums with integer arithmetic. The factors are copied from global memory to
// the far end of the most shared memory that a block takes.
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>

#include "ffi/gpu/launch.h"
#include "ffi/gpu/patch.h"
#include "ffi/gpu/tile.h"

namespace jaxops::gpu {

constexpr int kTypes = 5, kFactorBytes = 8192;

// These are not allocated, since freeing memory would wait for all that the device is doing.
JAXOPS_GLOBAL float check_mismatches[kTypes];
JAXOPS_GLOBAL Words<4, 16> check_factors[2][kFactorBytes / 16];

namespace {

constexpr int kDepth = kGroup;

// From -2 to 2, and with no symmetry that could hide a swap.
JAXOPS_DEVICE int factor(int which, int line, int depth) {
  return (((which * kGroup + line) * kDepth + depth + 1) * 2654435761u >> 13) % 5 - 2;
}

JAXOPS_DEVICE int product(int row, int column) {
  int sum = 0;
  JAXOPS_ROLLED
  for (int k = 0; k < kDepth; ++k) sum += factor(0, row, k) * factor(1, column, k);
  return sum;
}

// The first 16 columns of the product, times `second(column, k)`.
template <class Second>
JAXOPS_DEVICE int chained(int row, int column, const Second& second) {
  int sum = 0;
  JAXOPS_ROLLED
  for (int k = 0; k < kSide; ++k) sum += product(row, k) * second(column, k);
  return sum;
}

template <class T>
struct CheckKernel {
  static constexpr int kThreads = kWarp, kBlocks = 1;
  int type;

  JAXOPS_DEVICE void expect(bool is_right) const {
    if (!is_right) atomic_add(check_mismatches + type, 1.0f);
  }

  static JAXOPS_DEVICE T* in_global(int which) {
    return reinterpret_cast<T*>(check_factors[which]);
  }
  static JAXOPS_DEVICE char* in_shared(int which) {
    return shared_memory() + kSharedBytes - (which + 1) * kFactorBytes;
  }

  template <class Target>
  static JAXOPS_DEVICE Target staged(int which) {
    static_assert(Target::kBytes <= kFactorBytes);
    constexpr int kColumns = Target::kColumns;
    sync_block();
    JAXOPS_ROLLED
    for (int i = 4 * lane(); i < Target::kRows * kColumns; i += 4 * kWarp) {
      Floats<4> x;
      JAXOPS_EACH(j, 4) {
        const int row = i / kColumns, column = i % kColumns + j;
        x[j] = Target::kAlongDepth ? factor(which, row, column) : factor(which, column, row);
      }
      Chunk<T, 4>::of(x).put(in_global(which) + i);
    }
    sync_block();
    const Target tile{{in_shared(which)}};
    stage_evenly(tile, Target::kRows, Target::kRows, kColumns, in_global(which), kColumns);
    commit_copies();
    wait_copies<0>();
    round_own(tile);
    sync_block();
    return tile;
  }

  // It reads the sums back as the kernels do.
  template <int N, class Expected>
  JAXOPS_DEVICE void compare(const Sums<T> (&sums)[1][N], const Expected& expected) const {
    write_out<T>(sums, kSide, N * kSide, [&](int row, int column, auto x) {
      JAXOPS_EACH(i, kPerChunk<T>) expect(x[i] == expected(row, column + i));
    });
  }

  template <bool kAlongDepth>
  JAXOPS_DEVICE void check_tiles() const {
    using Factor = FactorTile<T, kGroup, kDepth, kAlongDepth>;
    const Factor left = staged<Factor>(0), right = staged<Factor>(1);
    Sums<T> sums[1][1] = {}, again[1][2] = {};
    multiply<T, kDepth>(sums, left, 0, right, 0);
    compare(sums, [](int row, int column) { return product(row, column); });
    if constexpr (!kAlongDepth) {
      multiply<T>(again, sums, staged<FollowingTile<T, kGroup, kSide>>(1));
      compare(again, [](int row, int column) {
        return chained(row, column, [](int line, int k) { return factor(1, line, k); });
      });
    }
  }

  using Wide = Patch<Path<Multiplied<T>>, 2>;
  using Narrow = Patch<Path<Multiplied<T>>, 1>;

  // Sixteen lines of a factor. FP8 must round the excess away.
  static JAXOPS_DEVICE Wide patch_of(int which, int first, float excess) {
    Wide x;
    JAXOPS_EACH(r, Wide::kRows) {
      JAXOPS_EACH(i, Wide::kRun) {
        x.rows[r][i] = (1.0f + excess) * factor(which, first + Wide::row(r), Wide::column() + i);
      }
    }
    return x;
  }

  template <class Result, class Expected>
  JAXOPS_DEVICE void compare_patch(const Result& x, const Expected& expected) const {
    JAXOPS_EACH(r, Result::kRows) {
      JAXOPS_EACH(i, Result::kRun)
        expect(x.rows[r][i] == expected(Result::row(r), Result::column() + i));
    }
  }

  JAXOPS_DEVICE void check_patches() const {
    constexpr bool kIsFp8 = std::is_same_v<T, Fp8>;
    using Soft = std::conditional_t<kIsFp8, F16, T>;
    const float excess = kIsFp8 ? 0.02f : 0.0f;
    const SharedLines<T> left{reinterpret_cast<T*>(in_shared(0)), 0, 0};
    const SharedLines<T> right{reinterpret_cast<T*>(in_shared(1)), 0, 0};
    const GlobalLines<T> weights{{}, in_global(1), 0};
    const ShortLines<Soft> transposed{{}, reinterpret_cast<Soft*>(in_shared(2))};
    sync_block();
    patch_of(0, 0, excess).put(left);
    patch_of(1, 0, excess).put(right);
    patch_of(1, 0, 0.0f).put_transposed(transposed);
    JAXOPS_ROLLED
    for (int first = 0; first < kGroup; first += kSide) {
      patch_of(1, first, excess).put(weights, [&](int row) { return first + row; });
    }
    sync_block();
    Wide dense{}, mixed{};
    Narrow scores{};
    dense.multiply(left, weights);
    scores.multiply(left, right);
    Chunk<Soft, Narrow::kRun> shares[Narrow::kRows];
    JAXOPS_EACH(r, Narrow::kRows) shares[r] = scores.template rounded<Soft>(r);
    mixed.multiply_result(shares, transposed, {{}, reinterpret_cast<Soft*>(in_shared(3))});
    compare_patch(dense, [](int row, int column) { return product(row, column); });
    compare_patch(mixed, [](int row, int column) {
      return chained(row, column, [](int depth, int line) { return factor(1, line, depth); });
    });
  }

  JAXOPS_DEVICE void operator()(Index) const {
    if (threads() != kWarp) return expect(false);
    if constexpr (!std::is_same_v<T, Fp8>) {
      check_tiles<true>();
      check_tiles<false>();
    }
    check_patches();
  }
};

// Runs the test on a stream, and waits for it. Returns the types that came out wrong.
std::string wrong_types(Stream stream) {
  void* mismatches;
  float counts[kTypes];
  const char* names[kTypes] = {"f16", "bf16", "f32 at default precision", "f32", "e4m3"};
  const Context context(stream, {}, true);
  throw_if_failed(JAXOPS_GPU(GetSymbolAddress)(&mismatches, check_mismatches));
  context.zero({static_cast<char*>(mismatches), sizeof counts});
  int type = 0;
  auto check = [&](auto... elements) {
    (launch(context, CheckKernel<decltype(elements)>{type++}, 1, context.warp_size(), kSharedBytes),
     ...);
  };
  check(F16{}, BF16{}, std::conditional_t<kIsNvidia, TF32, float>{}, float{}, Fp8{});
  throw_if_failed(JAXOPS_GPU(MemcpyAsync)(counts, mismatches, sizeof counts,
                                          JAXOPS_GPU(MemcpyDeviceToHost), stream));
  throw_if_failed(JAXOPS_GPU(StreamSynchronize)(stream));
  std::string wrong;
  for (int i = 0; i < kTypes; ++i) {
    if (counts[i] != 0.0f) wrong += (wrong.empty() ? "" : ", ") + std::string(names[i]);
  }
  return wrong;
}

// Undoes a step of the set-up, however the check ends.
template <class Undo>
struct Finally {
  Undo undo;
  ~Finally() { static_cast<void>(undo()); }
};
template <class Undo>
Finally(Undo) -> Finally<Undo>;

// The test runs on XLA's stream. But nothing may wait for one that is being recorded into a command
// buffer, and only a thread in the relaxed mode may then wait for another.
std::string wrong_types_beside(Stream xla_stream) {
  JAXOPS_GPU(StreamCaptureStatus) status;
  throw_if_failed(JAXOPS_GPU(StreamIsCapturing)(xla_stream, &status));
  if (status == JAXOPS_GPU(StreamCaptureStatusNone)) return wrong_types(xla_stream);
  auto mode = JAXOPS_GPU(StreamCaptureModeRelaxed);
  throw_if_failed(JAXOPS_GPU(ThreadExchangeStreamCaptureMode)(&mode));
  const Finally restore{[&] { return JAXOPS_GPU(ThreadExchangeStreamCaptureMode)(&mode); }};
  Stream stream;
  throw_if_failed(JAXOPS_GPU(StreamCreateWithFlags)(&stream, JAXOPS_GPU(StreamNonBlocking)));
  const Finally destroy{[&] { return JAXOPS_GPU(StreamDestroy)(stream); }};
  return wrong_types(stream);
}

// Each device has its own lock, since its test may wait for work that needs the other devices.
struct Verdict {
  std::mutex mutex;
  std::optional<std::string> wrong;
};

Verdict& verdict_on(int device) {
  static std::mutex mutex;
  static std::map<int, Verdict> verdicts;
  const std::lock_guard lock(mutex);
  return verdicts[device];
}

}  // namespace

void Context::require_sound_device() const {
  Verdict& verdict = verdict_on(device_);
  const std::lock_guard lock(verdict.mutex);
  if (!verdict.wrong) verdict.wrong = wrong_types_beside(static_cast<Stream>(stream_));
  if (verdict.wrong->empty()) return;
  throw std::runtime_error("a known matrix product came out wrong in " + *verdict.wrong);
}

}  // namespace jaxops::gpu
