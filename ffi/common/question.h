// A call that is described by shapes and options alone, so that a kernel can be asked about it.
//
// It is laid out as XLA lays out a real one, and so meets the very checks that a handler makes.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "ffi/common/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

class Question {
 public:
  // Each array's dtype, by its name in NumPy, and its shape.
  using Arrays = std::vector<std::pair<std::string, std::vector<Index>>>;
  using Attributes = std::map<std::string, std::variant<Index, double, std::string>>;

  // The arguments must outlive it.
  Question(Arrays& operands, Arrays& results, Attributes& attributes)
      : operands_(describe(operands)),
        results_(describe(results)),
        operand_types_(operands.size(), XLA_FFI_ArgType_BUFFER),
        result_types_(results.size(), XLA_FFI_RetType_BUFFER) {
    for (auto& [name, value] : attributes) {
      names_.push_back(span_of(name));
      const auto* text = std::get_if<std::string>(&value);
      attribute_types_.push_back(text ? XLA_FFI_AttrType_STRING : XLA_FFI_AttrType_SCALAR);
      values_.push_back(text ? static_cast<void*>(span_of(*text)) : scalar_of(value));
    }
  }

  // Gives `answer(call)`. The call's buffers have addresses, but must not be read or written.
  template <class Answer>
  Index ask(const Answer& answer) {
    const XLA_FFI_Args operands{XLA_FFI_Args_STRUCT_SIZE, nullptr, count(operands_),
                                operand_types_.data(), operands_.data()};
    const XLA_FFI_Rets results{XLA_FFI_Rets_STRUCT_SIZE, nullptr, count(results_),
                               result_types_.data(), results_.data()};
    const XLA_FFI_Attrs attributes{XLA_FFI_Attrs_STRUCT_SIZE, nullptr,       count(values_),
                                   attribute_types_.data(),   names_.data(), values_.data()};
    Call call(xla::ffi::RemainingArgs(&operands, 0), xla::ffi::RemainingRets(&results, 0),
              xla::ffi::Dictionary(&attributes));
    return answer(call);
  }

 private:
  static Index count(const std::vector<void*>& list) { return static_cast<Index>(list.size()); }

  static XLA_FFI_DataType dtype_named(const std::string& name) {
    if (name == "float32") return XLA_FFI_DataType_F32;
    if (name == "float16") return XLA_FFI_DataType_F16;
    if (name == "bfloat16") return XLA_FFI_DataType_BF16;
    if (name == "float8_e4m3fn") return XLA_FFI_DataType_F8E4M3FN;
    if (name == "int8") return XLA_FFI_DataType_S8;
    if (name == "int32") return XLA_FFI_DataType_S32;
    return name == "bool" ? XLA_FFI_DataType_PRED : XLA_FFI_DataType_INVALID;
  }

  std::vector<void*> describe(Arrays& arrays) {
    std::vector<void*> views;
    for (auto& [dtype, shape] : arrays) {
      buffers_.push_back({XLA_FFI_Buffer_STRUCT_SIZE, nullptr, dtype_named(dtype), nowhere(),
                          static_cast<Index>(shape.size()), shape.data()});
      views.push_back(&buffers_.back());
    }
    return views;
  }

  XLA_FFI_ByteSpan* span_of(const std::string& text) {
    return &spans_.emplace_back(XLA_FFI_ByteSpan{text.data(), text.size()});
  }

  XLA_FFI_Scalar* scalar_of(Attributes::mapped_type& value) {
    if (Index* integer = std::get_if<Index>(&value)) {
      return &scalars_.emplace_back(XLA_FFI_Scalar{XLA_FFI_DataType_S64, integer});
    }
    float* real = &reals_.emplace_back(static_cast<float>(std::get<double>(value)));
    return &scalars_.emplace_back(XLA_FFI_Scalar{XLA_FFI_DataType_F32, real});
  }

  // A deque's elements stay where they are.
  std::deque<XLA_FFI_Buffer> buffers_;
  std::deque<XLA_FFI_ByteSpan> spans_;
  std::deque<XLA_FFI_Scalar> scalars_;
  std::deque<float> reals_;
  std::vector<void*> operands_, results_, values_;
  std::vector<XLA_FFI_ArgType> operand_types_;
  std::vector<XLA_FFI_RetType> result_types_;
  std::vector<XLA_FFI_AttrType> attribute_types_;
  std::vector<XLA_FFI_ByteSpan*> names_;
};

}  // namespace jaxops
