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

#include "xla_pool.h"

namespace spanstep::internal::python {
namespace {

void require(spanstep_status status) {
  if (status > SPANSTEP_SKIPPED) throw std::runtime_error(spanstep_last_error());
}

std::int32_t dtype_of(const xla::Buffer& buffer) {
  switch (buffer.type) {
    case xla::Type::bf16:
      return SPANSTEP_BF16;
    case xla::Type::f16:
      return SPANSTEP_F16;
    case xla::Type::f64:
      return SPANSTEP_F64;
    default:  // Also the 32-bit words in which float64 state is kept beside narrower weights.
      return SPANSTEP_F32;
  }
}

bool is_half(const xla::Buffer& buffer) {
  return buffer.type == xla::Type::bf16 || buffer.type == xla::Type::f16;
}

std::size_t bytes_of(const xla::Buffer& buffer) {
  const std::int64_t width = is_half(buffer) ? 2 : buffer.type == xla::Type::f64 ? 8 : 4;
  return std::accumulate(buffer.shape, buffer.shape + buffer.rank, width, std::multiplies());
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
  std::unique_ptr<spanstep_optimizer, void (*)(spanstep_optimizer*)> optimizer = {
      nullptr, spanstep_optimizer_destroy};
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
    for (std::int64_t i = 2; i < list.count; ++i) {  // Both start with two scalars.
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
        lr_scale_(*static_cast<const float*>(operands_.next()->data)),
        options_(text_.next_string()),
        schedule_(text_.next_string()) {}

  void run() { averages_ ? average() : step(); }

 private:
  struct Leaf {
    std::int64_t group = 0;
    spanstep_view view = {};
    std::int64_t id = 0;

    [[nodiscard]] spanstep_view over(const xla::Buffer& buffer, void* data) const {
      spanstep_view result = view;
      result.data = data;
      result.dtype = dtype_of(buffer);
      return result;
    }
  };

  [[nodiscard]] spanstep_optimizer* optimizer() const { return bound_->optimizer.get(); }

  /// Makes an optimizer that has the groups, but no leaves yet.
  void create(std::string key) {
    bound_ = std::make_unique<Bound>(Bound{std::move(key), steps_});
    spanstep_optimizer* made = nullptr;
    require(spanstep_optimizer_create(options_, &made));
    bound_->optimizer.reset(made);
    for (std::int64_t left = numbers_.next(); left > 0; --left) {
      const char* group = text_.next_string();
      require(spanstep_optimizer_add_group(made, group, nullptr));
      spanstep_rule* rule = nullptr;
      require(spanstep_rule_create(group, &rule));
      rules_.emplace_back(rule, spanstep_rule_destroy);
    }
    for (const xla::Buffer* result : std::span(call_.results.entries, call_.results.count))
      taken_.insert(result->data);
  }

  Leaf next_leaf() {
    Leaf leaf = {numbers_.next()};
    leaf.view.rank = static_cast<std::int32_t>(std::min<std::int64_t>(numbers_.next(), 3));
    std::copy_n(numbers_.take(leaf.view.rank), leaf.view.rank, leaf.view.shape);
    std::copy_n(numbers_.take(leaf.view.rank), leaf.view.rank, leaf.view.strides);
    return leaf;
  }

  /// The memory of an operand that is only read, or a copy. XLA may keep equal arrays in one
  /// buffer, which the library would take for tied weights.
  void* unshared(const xla::Buffer& buffer) {
    if (taken_.insert(buffer.data).second) return buffer.data;
    std::vector<double>& copy = copies_.emplace_back(bytes_of(buffer) / sizeof(double) + 1);
    return std::memcpy(copy.data(), buffer.data, bytes_of(buffer));
  }

  void add(Leaf& leaf, const spanstep_view& weights) {
    spanstep_state state = {};
    require(spanstep_rule_state(rules_.at(leaf.group).get(), &weights, nullptr, 0, &state));
    for (spanstep_view& tensor : std::span(state.tensors, state.count)) {
      const xla::Buffer& operand = *operands_.next();
      tensor.data = averages_ ? unshared(operand) : results_.next()->data;
    }
    require(spanstep_optimizer_add_param_with_state(optimizer(), leaf.group, text_.next_string(),
                                                    &weights, &state, &leaf.id));
    require(spanstep_optimizer_set_step_count(optimizer(), leaf.id, steps_));
  }

  void bind_for_step() {
    while (!numbers_.empty()) {
      Leaf leaf = next_leaf();
      const xla::Buffer& weights = *operands_.next();
      const xla::Buffer& gradient = *operands_.next();
      const xla::Buffer& result = *results_.next();
      // Only a step in place keeps a master copy, or rounds stochastically.
      const bool in_place = is_half(weights);
      add(leaf, leaf.over(weights, in_place ? result.data : unshared(weights)));
      const spanstep_view view = leaf.over(gradient, in_place ? unshared(gradient) : result.data);
      if (!in_place) {
        require(spanstep_optimizer_set_output(optimizer(), leaf.id, &view));
        bound_->changes.emplace_back(static_cast<std::byte*>(result.data), bytes_of(result));
      }
      require(spanstep_optimizer_set_grad(optimizer(), leaf.id, &view));
    }
  }

  void step() {
    auto& applied = *static_cast<bool*>(results_.next()->data);
    auto& norm = *static_cast<float*>(results_.next()->data);
    bound_.reset(last_bound.exchange(nullptr));
    if (std::string key = key_of(call_); !bound_ || bound_->key != key || bound_->steps != steps_) {
      create(std::move(key));
      bind_for_step();
    }
    const spanstep_executor executor = pool_.executor();
    require(spanstep_optimizer_set_executor(optimizer(), &executor));
    spanstep_step_options options = SPANSTEP_STEP_DEFAULTS;
    options.lr_scale = lr_scale_;
    if (*schedule_ != '\0') require(spanstep_schedule(schedule_, steps_, &options.lr_scale));
    spanstep_step_report report = {};
    require(spanstep_optimizer_step(optimizer(), &options, &report));
    applied = report.applied != 0;
    norm = static_cast<float>(report.grad_norm);
    if (applied) {
      ++bound_->steps;
    } else {
      for (const std::span<std::byte> change : bound_->changes)
        std::ranges::fill(change, std::byte{});
    }
    if (copies_.empty()) delete last_bound.exchange(bound_.release());
  }

  void average() {
    create({});
    while (!numbers_.empty()) {
      Leaf leaf = next_leaf();
      const xla::Buffer& weights = *operands_.next();
      const xla::Buffer& result = *results_.next();
      add(leaf, leaf.over(weights, unshared(weights)));
      const spanstep_view out = leaf.over(result, result.data);
      require(spanstep_optimizer_average(optimizer(), leaf.id, &out));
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
  float lr_scale_;
  const char* options_;
  const char* schedule_;
  std::unordered_set<const void*> taken_;
  std::vector<std::vector<double>> copies_;
  std::vector<std::unique_ptr<spanstep_rule, void (*)(spanstep_rule*)>> rules_;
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
