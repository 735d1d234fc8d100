// A call builds an optimizer around XLA's buffers, which hold all of its state. So a compiled
// function can be cached, or run on several threads at once, and has the bits of any other
// optimizer.

#include "xla_step.h"

#include <cstring>
#include <functional>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "engine/options.h"
#include "engine/rule_json.h"
#include "spanstep/c_api.h"
#include "xla_pool.h"

namespace spanstep::internal::python {
namespace {

DType dtype_of(const xla::Buffer& buffer) {
  if (buffer.type == xla::Type::bf16) return DType::bf16;
  if (buffer.type == xla::Type::f16) return DType::f16;
  return buffer.type == xla::Type::f64 ? DType::f64 : DType::f32;
}

std::size_t bytes_of(const xla::Buffer& buffer) {
  return std::accumulate(buffer.shape, buffer.shape + buffer.rank, size_of(dtype_of(buffer)),
                         std::multiplies<std::int64_t>());
}

/// Hands out the entries of a list in order.
template <class T>
class Queue {
 public:
  Queue(const T* first, std::size_t count) : rest_(first, count) {}

  [[nodiscard]] bool empty() const { return rest_.empty(); }

  const T* take(std::size_t count) {
    if (count > rest_.size()) throw std::runtime_error("the call is from another release");
    return std::exchange(rest_, rest_.subspan(count)).data();
  }
  const T& next() { return *take(1); }

  const char* next_string() { return take(std::ranges::find(rest_, '\0') - rest_.begin() + 1); }

 private:
  std::span<const T> rest_;
};

template <class T>
const T& attribute(const xla::Call& call, std::string_view name) {
  for (std::int64_t i = 0; i < call.attributes.count; ++i) {
    const xla::Text& own = *call.attributes.names[i];
    if (std::string_view(own.data, own.size) == name)
      return *static_cast<const T*>(call.attributes.values[i]);
  }
  throw std::runtime_error("the call is from another release");
}

/// An optimizer that is bound to the buffers of a call.
struct Bound {
  std::string key;  ///< All that decides the binding.
  std::int64_t steps = 0;
  std::vector<std::span<std::byte>> changes = {};
  std::vector<double> rates = {};  ///< The groups' own, before the call's factors.
  Optimizer optimizer{};
};

/// That of the last step. A training loop that donates its arrays mostly comes back with the same
/// buffers, and binding them anew would take as long as stepping 10,000 weights for each leaf.
std::atomic<Bound*> last_bound = nullptr;

std::string key_of(const xla::Call& call) {
  const auto& text = attribute<xla::Text>(call, "text");
  const auto& numbers = attribute<xla::Numbers>(call, "numbers");
  std::string key(text.data, text.size);
  key.append(static_cast<const char*>(numbers.data), numbers.count * sizeof(std::int64_t));
  for (const xla::Buffers& list : {call.operands, call.results}) {
    for (std::int64_t i = 2; i < list.count; ++i) {  // Both start with two that are not bound.
      key.append(reinterpret_cast<const char*>(&list.entries[i]->data), sizeof(void*));
      key.push_back(static_cast<char>(list.entries[i]->type));
    }
  }
  return key;
}

class TreeCall {
 public:
  explicit TreeCall(const xla::Call& call)
      : call_(call),
        operands_(call.operands.entries, call.operands.count),
        results_(call.results.entries, call.results.count),
        text_(attribute<xla::Text>(call, "text").data, attribute<xla::Text>(call, "text").size),
        numbers_(static_cast<const std::int64_t*>(attribute<xla::Numbers>(call, "numbers").data),
                 attribute<xla::Numbers>(call, "numbers").count),
        averages_(numbers_.next() != 0),
        pool_(call, numbers_.next()),
        steps_(*static_cast<const std::int32_t*>(operands_.next()->data)),
        factors_(static_cast<const float*>(operands_.next()->data)),
        options_(text_.next_string()),
        schedule_(text_.next_string()) {}

  void run() { averages_ ? average() : step(); }

 private:
  /// Makes an optimizer that has the groups, but no leaves yet.
  void create(std::string key) {
    bound_ = std::make_unique<Bound>(Bound{std::move(key), steps_});
    OptimizerOptions options;
    JsonOptions("optimizer", options_).read("optimizer", fields_of(options));
    bound_->optimizer.set_options(options);
    for (std::int64_t left = numbers_.next(); left > 0; --left) {
      Precision precision;
      const Rule rule = parse_rule({"group", text_.next_string()}, precision);
      bound_->optimizer.add_group(rule, precision);
      bound_->rates.push_back(std::visit([](const auto& own) { return own.lr; }, rule));
    }
    for (const xla::Buffer* result : std::span(call_.results.entries, call_.results.count))
      taken_.insert(result->data);
  }

  /// The memory of an operand that is only read, or a copy. XLA may keep equal arrays in one
  /// buffer, which the library would take for tied weights.
  void* unshared(void* data, std::size_t bytes) {
    if (taken_.insert(data).second) return data;
    return std::memcpy(copies_.emplace_back(bytes / sizeof(double) + 1).data(), data, bytes);
  }

  /// Registers the next leaf. Returns its id, and the view of its result.
  std::pair<ParamId, View> add_leaf() {
    Optimizer& optimizer = bound_->optimizer;
    const auto group = GroupId(numbers_.next());
    const xla::Buffer& given = *operands_.next();
    View weights(unshared(given.data, bytes_of(given)), dtype_of(given),
                 static_cast<int>(std::min<std::int64_t>(numbers_.next(), 3)), {}, {});
    std::copy_n(numbers_.take(weights.rank), weights.rank, weights.shape.begin());
    std::copy_n(numbers_.take(weights.rank), weights.rank, weights.strides.begin());
    const xla::Buffer& result = *results_.next();
    if (!averages_) operands_.next();  // The gradient, which is the result's memory.

    State state(optimizer.rule(group), weights, optimizer.precision(group));
    for (StateTensor& tensor : state.tensors()) {
      const xla::Buffer& operand = *operands_.next();
      const std::int64_t bytes = tensor.view.size() * size_of(tensor.view.dtype);
      tensor.view.data = averages_ ? unshared(operand.data, bytes) : results_.next()->data;
    }
    const ParamId id = optimizer.add(group, text_.next_string(), weights, {}, state);
    optimizer.set_step_count(id, steps_);
    if (!averages_)
      bound_->changes.emplace_back(static_cast<std::byte*>(result.data), bytes_of(result));
    return {id, {result.data, dtype_of(result), weights.rank, weights.shape, weights.strides}};
  }

  void step() {
    auto& applied = *static_cast<bool*>(results_.next()->data);
    auto& norm = *static_cast<float*>(results_.next()->data);
    bound_.reset(last_bound.exchange(nullptr));
    if (std::string key = key_of(call_); !bound_ || bound_->key != key || bound_->steps != steps_) {
      for (create(std::move(key)); !numbers_.empty();) {
        const auto [id, change] = add_leaf();
        bound_->optimizer.set_output(id, change);
        bound_->optimizer.set_grad(id, change);
      }
    }
    Optimizer& optimizer = bound_->optimizer;
    OptimizerOptions options = optimizer.options();
    options.executor = &pool_;
    optimizer.set_options(options);
    for (std::size_t group = 0; group < bound_->rates.size(); ++group)
      optimizer.set_lr(GroupId(group), bound_->rates[group] * factors_[1 + group]);
    double lr_scale = factors_[0];
    if (*schedule_ != '\0' && spanstep_schedule(schedule_, steps_, &lr_scale) != SPANSTEP_OK)
      throw std::runtime_error(spanstep_last_error());
    const StepReport report = optimizer.step({.lr_scale = lr_scale});
    applied = report.applied;
    norm = static_cast<float>(report.grad_norm.value_or(-1));
    if (applied) {
      ++bound_->steps;
    } else {
      for (const std::span<std::byte> change : bound_->changes)
        std::ranges::fill(change, std::byte{});
    }
    if (copies_.empty()) delete last_bound.exchange(bound_.release());
  }

  void average() {
    for (create({}); !numbers_.empty();) {
      const auto [id, out] = add_leaf();
      bound_->optimizer.average(id, out);
    }
  }

  const xla::Call& call_;
  Queue<const xla::Buffer*> operands_;
  Queue<const xla::Buffer*> results_;
  Queue<char> text_;
  Queue<std::int64_t> numbers_;
  bool averages_;
  XlaPool pool_;
  std::int64_t steps_;
  const float* factors_;
  const char* options_;
  const char* schedule_;
  std::unordered_set<const void*> taken_;
  std::vector<std::vector<double>> copies_;
  std::unique_ptr<Bound> bound_;
};

xla::Error* handle(const xla::Call* call) {
  if (const xla::Extension* query = call->head.extension;
      query != nullptr && query->kind == xla::Extension::kMetadata) {
    // XLA refuses a handler that is newer than itself.
    const int minor_number =
        call->api == nullptr ? xla::kOldestMinorVersion
                             : std::min(call->api->version.minor_number, xla::kNewestMinorVersion);
    query->metadata->version = {{sizeof(xla::Version)}, 0, minor_number};
    query->metadata->traits = 0;
    return nullptr;
  }
  try {
    TreeCall(*call).run();
    return nullptr;
  } catch (const std::exception& error) {
    xla::MakeError request = {{sizeof(request)}, error.what(), xla::MakeError::kInvalidArgument};
    return call->api->make_error(&request);
  }
}

}  // namespace

void* xla_handler() { return reinterpret_cast<void*>(handle); }

}  // namespace spanstep::internal::python
