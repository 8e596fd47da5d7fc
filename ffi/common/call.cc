#include "ffi/common/call.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "ffi/common/version.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {
namespace {

namespace ffi = xla::ffi;

enum class Role { kInput, kMask, kCodes, kIntegers, kOutput, kIntegerOutput, kSum };

struct Buffer {
  std::string name;
  ffi::AnyBuffer data;
  bool is_result;
  bool claimed = false;
  bool is_sum = false;
  std::vector<Index> batch_strides = {};  // Along the merged batch axes, innermost first.
};

[[noreturn]] void fail(const std::string& message) { throw std::invalid_argument(message); }

template <class T>
T value_of(ffi::ErrorOr<T> result) {
  if (result.has_error()) fail(result.error().message());
  return *result;
}

std::vector<std::string> split(std::string_view text) {
  std::vector<std::string> words;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    words.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return words;
}

Index within(const char* name, Index value, Index lowest, Index highest) {
  if (value < lowest || value > highest) {
    fail("`" + std::string(name) + "` must be from " + std::to_string(lowest) + " to " +
         std::to_string(highest) + ", not " + std::to_string(value));
  }
  return value;
}

std::vector<std::string> split_names(std::string_view text, size_t expected) {
  const std::vector<std::string> names = split(text);
  if (names.size() != expected) {
    fail("`" + std::string(text) + "` must name " + std::to_string(expected) + " buffers");
  }
  return names;
}

Index checked_product(Index a, Index b) {
  Index product;
  if (__builtin_mul_overflow(a, b, &product)) fail("a size overflows 64 bits");
  return product;
}

Index stride_of(const Buffer& buffer, size_t axis) {
  const auto dims = buffer.data.dimensions();
  Index stride = 1;
  for (size_t i = axis + 1; i < dims.size(); ++i) stride = checked_product(stride, dims[i]);
  return stride;
}

Bytes bytes_of(const Buffer& buffer) {
  return {static_cast<char*>(buffer.data.untyped_data()),
          static_cast<Index>(buffer.data.size_bytes())};
}

DType dtype_of(const Buffer& buffer, Role role, bool allows_fp8) {
  const ffi::DataType type = buffer.data.element_type();
  if (role == Role::kMask) {
    if (type != ffi::DataType::PRED) fail("`" + buffer.name + "` must be bool");
    return DType::kBool;
  }
  if (role == Role::kCodes) {
    if (type != ffi::DataType::S8) fail("`" + buffer.name + "` must be int8");
    return DType::kS8;
  }
  if (role == Role::kIntegers || role == Role::kIntegerOutput) {
    if (type != ffi::DataType::S32) fail("`" + buffer.name + "` must be int32");
    return DType::kS32;
  }
  if (type == ffi::DataType::F32) return DType::kF32;
  if (role == Role::kSum) fail("`" + buffer.name + "` must be f32");
  if (type == ffi::DataType::F16) return DType::kF16;
  if (type == ffi::DataType::BF16) return DType::kBF16;
  if (type == ffi::DataType::F8E4M3FN && allows_fp8) return DType::kE4M3;
  fail("`" + buffer.name + "` must be f32, f16" + (allows_fp8 ? ", bf16 or e4m3" : " or bf16"));
}

// A program from `jax.export` may have been lowered by any jaxops.
void check_version(const ffi::Dictionary& attributes) {
  const auto stated = attributes.get<std::string_view>("version");
  const std::string version(stated.has_value() ? *stated : "0.1.0");  // That release stated none.
  if (version != kVersion) {
    fail("this program was exported with jaxops " + version + ", but is run with jaxops " +
         kVersion + ". Export it again, or install that version.");
  }
}

}  // namespace

struct Call::State {
  ffi::Dictionary attributes;
  std::vector<Buffer> buffers = {};
  std::vector<Index> batch = {};
  std::vector<Index> merged = {};  // Innermost first; never empty.
  Index items = 1;
  std::map<char, Index> sizes = {};
  bool allows_fp8 = false;

  Buffer* find(const char* name, bool is_result) {
    for (Buffer& buffer : buffers) {
      if (buffer.is_result == is_result && buffer.name == name) return &buffer;
    }
    return nullptr;
  }

  void find_batch(size_t rank) {
    batch.assign(rank, 1);
    for (const Buffer& buffer : buffers) {
      const auto dims = buffer.data.dimensions();
      if (dims.size() < rank) fail("`" + buffer.name + "` has fewer axes than `batch_rank`");
      for (size_t axis = 0; axis < rank; ++axis) {
        batch[axis] = batch[axis] == 0 || dims[axis] == 0 ? 0 : max(batch[axis], dims[axis]);
      }
    }
    for (Index size : batch) items = checked_product(items, size);
  }

  // Joins neighbouring batch axes that every buffer walks as one, so that kernels see long runs.
  void merge_batch() {
    for (size_t axis = batch.size(); items > 0 && axis-- > 0;) {
      if (batch[axis] == 1) continue;
      auto stride = [&](const Buffer& buffer) {
        return buffer.data.dimensions()[axis] == batch[axis] ? stride_of(buffer, axis) : 0;
      };
      auto continues = [&](const Buffer& buffer) {
        return stride(buffer) == buffer.batch_strides.back() * merged.back();
      };
      if (!merged.empty() && std::all_of(buffers.begin(), buffers.end(), continues)) {
        merged.back() *= batch[axis];
        continue;
      }
      merged.push_back(batch[axis]);
      for (Buffer& buffer : buffers) buffer.batch_strides.push_back(stride(buffer));
    }
    if (merged.empty()) merged.push_back(1);
    if (merged.size() > kMaxBatchRank) fail("too many differently mapped batch axes");
  }

  void check_axes(const Buffer& buffer, std::string_view axes) {
    const auto dims = buffer.data.dimensions();
    const size_t rank = batch.size() + axes.size() - std::count(axes.begin(), axes.end(), '#');
    if (dims.size() != rank) {
      fail("`" + buffer.name + "` must have " + std::to_string(rank) + " axes, not " +
           std::to_string(dims.size()));
    }
    for (size_t i = 0, axis = batch.size(); i < axes.size(); ++i, ++axis) {
      const bool broadcasts = axes[i] == '#';
      const char name = axes[broadcasts ? ++i : i];
      if (broadcasts && dims[axis] == 1) continue;
      const bool is_digit = name >= '0' && name <= '9';
      const Index expected = is_digit ? name - '0' : sizes.emplace(name, dims[axis]).first->second;
      if (dims[axis] != expected) {
        fail("axis " + std::to_string(axis) + " of `" + buffer.name + "` must be " +
             std::to_string(expected) + ", not " + std::to_string(dims[axis]));
      }
    }
  }

  Tensor claim(const char* name, const char* axes, Role role, bool required) {
    Tensor tensor{};
    tensor.rank = static_cast<int>(merged.size());
    std::copy(merged.begin(), merged.end(), tensor.sizes);
    const bool is_output = role == Role::kOutput || role == Role::kIntegerOutput;
    Buffer* buffer = find(name, is_output || role == Role::kSum);
    if (buffer == nullptr) {
      if (required) fail("`" + std::string(name) + "` is missing");
      return tensor;
    }
    check_axes(*buffer, axes);
    if (is_output && !std::equal(batch.begin(), batch.end(), buffer->data.dimensions().begin())) {
      fail("`" + buffer->name + "` must span the whole batch");
    }
    buffer->claimed = true;
    buffer->is_sum = role == Role::kSum;
    tensor.base = {static_cast<char*>(buffer->data.untyped_data()),
                   dtype_of(*buffer, role, allows_fp8)};
    if (buffer->data.element_count() == 0) tensor.base.bytes = nullptr;
    std::copy(buffer->batch_strides.begin(), buffer->batch_strides.end(), tensor.strides);
    return tensor;
  }
};

Call::Call(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
           const ffi::Dictionary& attributes) {
  check_version(attributes);
  auto state = std::make_unique<State>(State{attributes});
  state_ = state.get();
  auto names = [&](const char* key, size_t count) {
    return split_names(value_of(attributes.get<std::string_view>(key)), count);
  };
  size_t i = 0;
  for (const std::string& name : names("operands", operands.size())) {
    state->buffers.push_back({name, value_of(operands.get<ffi::AnyBuffer>(i++)), false});
  }
  i = 0;
  for (const std::string& name : names("results", results.size())) {
    state->buffers.push_back({name, *value_of(results.get<ffi::AnyBuffer>(i++)), true});
  }
  state->find_batch(integer("batch_rank", 0, 64));
  state->merge_batch();
  state.release();
}

Call::~Call() { delete state_; }

Tensor Call::input(const char* name, const char* axes) {
  return state_->claim(name, axes, Role::kInput, true);
}
Tensor Call::optional_input(const char* name, const char* axes) {
  return state_->claim(name, axes, Role::kInput, false);
}
Tensor Call::codes(const char* name, const char* axes) {
  return state_->claim(name, axes, Role::kCodes, true);
}
Tensor Call::optional_mask(const char* name, const char* axes) {
  return state_->claim(name, axes, Role::kMask, false);
}
Tensor Call::optional_integers(const char* name, const char* axes) {
  return state_->claim(name, axes, Role::kIntegers, false);
}
Tensor Call::output(const char* name, const char* axes) {
  return state_->claim(name, axes, Role::kOutput, true);
}
Tensor Call::optional_output(const char* name, const char* axes) {
  return state_->claim(name, axes, Role::kOutput, false);
}
Tensor Call::integer_output(const char* name, const char* axes) {
  return state_->claim(name, axes, Role::kIntegerOutput, true);
}
Tensor Call::optional_sum(const char* name, const char* axes) {
  return state_->claim(name, axes, Role::kSum, false);
}

Bytes Call::workspace() {
  Buffer* buffer = state_->find("workspace", true);
  if (buffer == nullptr) return {};
  require(optional_output("workspace", "_").base.dtype == DType::kF32, "`workspace` must be f32");
  return bytes_of(*buffer);
}

void Call::allow_fp8() { state_->allows_fp8 = true; }
bool Call::has_input(const char* name) const { return state_->find(name, false) != nullptr; }
Index Call::items() const { return state_->items; }
Index Call::size(char axis) const { return state_->sizes.at(axis); }
void Call::set_size(char axis, Index size) { state_->sizes[axis] = size; }

Index Call::stride(const char* name, int axis) const {
  const Buffer* buffer = state_->find(name, false);
  const size_t index = state_->batch.size() + axis;
  return buffer && buffer->data.dimensions()[index] != 1 ? stride_of(*buffer, index) : 0;
}

Index Call::integer(const char* name, Index lowest, Index highest) const {
  return within(name, value_of(state_->attributes.get<int64_t>(name)), lowest, highest);
}

int Call::integers(const char* name, Index lowest, Index highest, Index* values, int most) const {
  const auto words = split(value_of(state_->attributes.get<std::string_view>(name)));
  if (words.size() > static_cast<size_t>(most)) fail("`" + std::string(name) + "` is too long");
  for (const std::string& word : words) {
    const char* end = word.data() + word.size();
    const auto [stop, error] = std::from_chars(word.data(), end, *values);
    if (error != std::errc{} || stop != end) fail("`" + std::string(name) + "` must be integers");
    within(name, *values++, lowest, highest);
  }
  return static_cast<int>(words.size());
}

float Call::real(const char* name) const { return value_of(state_->attributes.get<float>(name)); }

Activation Call::activation(const char* name) const {
  return static_cast<Activation>(integer(name, 0, static_cast<Index>(Activation::kGeluTanh)));
}

bool Call::int8(Index terms) const {
  const bool is_asked = integer("int8", 0, 1);
  require(!is_asked || terms <= 1 << 17, "a product has too many terms for `int8`");
  return is_asked;
}

void Call::require(bool condition, const char* message) const {
  if (!condition) fail(message);
}

bool Call::start(const std::function<void(Bytes)>& zero) {
  bool has_work = false;
  for (const Buffer& buffer : state_->buffers) {
    if (!buffer.claimed) fail("it takes no `" + buffer.name + "`, or only one");
    if (!buffer.is_result || buffer.data.element_count() == 0) continue;
    if (buffer.is_sum) zero(bytes_of(buffer));
    has_work |= state_->items > 0 && buffer.name != "workspace";
  }
  return has_work;
}

}  // namespace jaxops
