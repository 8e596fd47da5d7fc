// Counts what the kernels would ask of an NVIDIA chip's memory.
//
// The kernels are compiled with ThreadSanitizer's calls before each access, and this file takes the
// place of its runtime. A *request* is one access of a warp: the nth time that each lane, since the
// warp last met, has come to one place in the code.
#include "tests/emulator/counters.h"

#include <cxxabi.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <tuple>

#include "tests/emulator/instructions.h"

namespace emulator {
namespace {

constexpr int kLanes = 32, kBanks = 32, kBankBytes = 4, kSectorBytes = 32, kWidest = 16;

enum Kind { kShared, kGlobalRead, kGlobalWrite };

struct Access {
  const void* site;
  Kind kind;
  int bytes;
  size_t offset;  // Each buffer starts at a multiple of 2^40.
};

struct Traffic {
  long requests = 0, sectors = 0, bytes = 0;  // A byte that several lanes share counts once.
};

struct Counts {
  Launch launch;
  long blocks_run = 0, products = 0, shared_requests = 0, conflicts = 0;
  Traffic reads = {}, writes = {};
};

// The lanes of a request, and their offsets.
using Request = std::vector<std::pair<int, size_t>>;

// Lanes are served in groups that ask for 128 bytes at most. A group takes a further turn for each
// further word that it wants of one bank.
long conflicts_in(const Request& request, int bytes) {
  const int group_size = kLanes * kBankBytes / std::max(bytes, kBankBytes);
  std::map<std::pair<int, int>, std::set<size_t>> words;  // By group and bank.
  for (const auto& [lane, offset] : request) {
    for (size_t word = offset / kBankBytes; word * kBankBytes < offset + bytes; ++word) {
      words[{lane / group_size, word % kBanks}].insert(word);
    }
  }
  std::map<int, long> most;
  for (const auto& [key, wanted] : words) {
    most[key.first] = std::max<long>(most[key.first], wanted.size() - 1);
  }
  long total = 0;
  for (const auto& [group, extra] : most) total += extra;
  return total;
}

void add(Traffic& traffic, const Request& request, int bytes) {
  std::set<size_t> offsets, sectors;
  for (const auto& [lane, offset] : request) {
    offsets.insert(offset);
    sectors.insert(offset / kSectorBytes);
  }
  ++traffic.requests;
  traffic.sectors += sectors.size();
  traffic.bytes += offsets.size() * bytes;
}

class Counters : public Observer {
 public:
  int sampled = 0;  // How many blocks of each launch run.
  std::vector<Counts> launches;

  Counters() { observer = this; }

  void on_call(const std::vector<std::string_view>& buffers) override { buffers_ = buffers; }
  void on_launch(const Launch& launch) override { launches.push_back({launch}); }

  // The middle one of each of `sampled` equal runs.
  bool runs_block(int block) override {
    Counts& counts = launches.back();
    const long blocks = counts.launch.blocks, count = std::min<long>(sampled, blocks);
    const bool runs =
        counts.blocks_run < count && block == (2 * counts.blocks_run + 1) * blocks / (2 * count);
    counts.blocks_run += runs;
    return is_running_ = runs;
  }

  void on_stop(int first_thread, Instruction instruction) override {
    using Place = std::tuple<const void*, Kind, int>;
    std::map<Place, std::vector<Request>> requests;
    for (int lane = 0; lane < kLanes; ++lane) {
      std::map<Place, size_t> times;
      for (const Access& access : accesses_[first_thread + lane]) {
        const Place place{access.site, access.kind, access.bytes};
        const size_t nth = times[place]++;
        if (nth == requests[place].size()) requests[place].emplace_back();
        requests[place][nth].emplace_back(lane, access.offset);
      }
      accesses_[first_thread + lane].clear();
    }
    Counts& counts = launches.back();
    counts.products += instruction == multiply;
    for (const auto& [place, each] : requests) {
      const auto [site, kind, bytes] = place;
      for (const Request& request : each) {
        if (kind == kShared) {
          ++counts.shared_requests;
          counts.conflicts += conflicts_in(request, bytes);
        } else {
          add(kind == kGlobalRead ? counts.reads : counts.writes, request, bytes);
        }
      }
    }
  }

  // All but shared memory and the call's buffers stands for registers and parameters.
  void note(const void* site, const void* address, size_t bytes, bool writes) {
    if (!is_running_) return;
    auto add_if_in = [&](std::string_view memory, Kind kind, size_t start) {
      const size_t offset = static_cast<const char*>(address) - memory.data();
      for (size_t i = 0; offset < memory.size() && i < bytes; i += kWidest) {
        const int size = static_cast<int>(std::min<size_t>(bytes - i, kWidest));
        accesses_[running.thread].push_back({site, kind, size, start + offset + i});
      }
    };
    add_if_in({running.shared, static_cast<size_t>(launches.back().launch.shared_bytes)}, kShared,
              0);
    for (size_t i = 0; i < buffers_.size(); ++i) {
      add_if_in(buffers_[i], writes ? kGlobalWrite : kGlobalRead, i << 40);
    }
  }

  void on_end() override { is_running_ = false; }

 private:
  bool is_running_ = false;
  std::vector<std::string_view> buffers_;
  std::vector<Access> accesses_[1024];
} counters;

std::string describe(const Counts& counts) {
  char* name = abi::__cxa_demangle(counts.launch.mangled_name, nullptr, nullptr, nullptr);
  std::ostringstream line;
  line << name;
  std::free(name);
  for (const long number :
       {long{counts.launch.blocks}, long{counts.launch.threads}, long{counts.launch.shared_bytes},
        counts.blocks_run, counts.products, counts.shared_requests, counts.conflicts,
        counts.reads.requests, counts.reads.sectors, counts.reads.bytes, counts.writes.requests,
        counts.writes.sectors, counts.writes.bytes}) {
    line << '\t' << number;
  }
  return line.str();
}

}  // namespace

void move(void* to, const void* from, size_t bytes) {
  counters.note(__builtin_return_address(0), from, bytes, false);
  counters.note(__builtin_return_address(0), to, bytes, true);
  std::memcpy(to, from, bytes);
}

extern "C" {

// Gives a line for each launch since it was last called, and runs `sampled` blocks of later ones.
__attribute__((visibility("default"))) const char* take_counts(int sampled) {
  static std::string text;
  const std::lock_guard lock(device);
  text.clear();
  for (const Counts& counts : counters.launches) text += describe(counts) + '\n';
  counters.launches.clear();
  counters.sampled = sampled;
  return text.c_str();
}

#define JAXOPS_DEFINE_HOOKS(kind, writes)                               \
  void __tsan_##kind##_range(void* address, size_t bytes) {             \
    counters.note(__builtin_return_address(0), address, bytes, writes); \
  }                                                                     \
  JAXOPS_DEFINE_HOOK(kind, writes, 1)                                   \
  JAXOPS_DEFINE_HOOK(kind, writes, 2)                                   \
  JAXOPS_DEFINE_HOOK(kind, writes, 4)                                   \
  JAXOPS_DEFINE_HOOK(kind, writes, 8)                                   \
  JAXOPS_DEFINE_HOOK(kind, writes, 16)
#define JAXOPS_DEFINE_HOOK(kind, writes, bytes)                         \
  void __tsan_##kind##bytes(void* address) {                            \
    counters.note(__builtin_return_address(0), address, bytes, writes); \
  }
JAXOPS_DEFINE_HOOKS(read, false)
JAXOPS_DEFINE_HOOKS(write, true)

// The rest of what the compiled code and machine.cc expect of a sanitizer.
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
void __sanitizer_start_switch_fiber(void**, const void*, size_t) {}
void __sanitizer_finish_switch_fiber(void*, const void**, size_t*) {}
}

}  // namespace emulator
