// Seeded sequences of calls, held to the formulas in double. The other suites try one feature at a
// time; this one is for their combinations.
#include <deque>
#include <random>

#include "support/catch.h"
#include "support/checkpoints.h"
#include "support/exact.h"

namespace test {
namespace {

using namespace spanstep;

constexpr std::array kNames = {"a", "b"};
constexpr std::array kWeightTypes = {DType::f32, DType::bf16, DType::f16, DType::f64};

/// One process of a run: an optimizer and its memory.
struct Process {
  Process(const Rule& rule, const Shape& shape, DType dtype, Layout layout, bool is_reversed) {
    const GroupId group = optimizer.add_group(rule);
    for (std::size_t i = 0; i < kNames.size(); ++i) {
      weights.emplace_back(shape, Values(), dtype, layout);
      gradients.emplace_back(shape);
    }
    for (const std::size_t i : {is_reversed ? 1 : 0, is_reversed ? 0 : 1})
      ids.at(i) = optimizer.add(group, kNames.at(i), weights[i].view);
  }

  std::deque<Tensor> weights;
  std::deque<Tensor> gradients;
  std::array<ParamId, 2> ids = {};
  Optimizer optimizer{{.threads = 1}};
};

class Run {
 public:
  Run(const Rule& rule, std::uint64_t seed) : random_(seed), rule_(rule) {
    if (takes_flat(rule) && draw(3) == 0) shape_ = {19};
    process_ = new_process(rule_, kWeightTypes.at(draw(4)));
    for (std::size_t i = 0; i < kNames.size(); ++i) {
      starts_.at(i) = coarse(gaussian(count_of(shape_), random_(), 0.05F));
      write(process_->weights[i].view, starts_.at(i));
      models_.emplace_back(shape_, starts_.at(i));
    }
  }

  void call() {
    switch (draw(12)) {
      case 0:
        is_frozen_.at(draw(2)) ^= true;
        history += " freeze";
        break;
      case 1:
      case 2:
        take(changed_rule());
        process_->optimizer.set_rule(GroupId(0), rule_);
        history += " set_rule";
        break;
      case 3:
      case 4:
        resume(kWeightTypes.at(draw(4)));
        break;
      case 5:
        publish();
        break;
      case 6:
      case 7:
        start_anew(draw(2), draw(2) == 0);
        break;
      default:
        step();
    }
  }

  /// The largest error of any true weights or average, as a share of the distance moved.
  [[nodiscard]] double error() const {
    // A load into float64 gives the weights with all their digits.
    Process probe(Sgd{}, shape_, DType::f64, Layout::row_major, false);
    probe.optimizer.load(saved(process_->optimizer, {.weights = true}),
                         {.partial = true, .keep_options = true, .weights = true});
    double largest = 0;
    for (std::size_t i = 0; i < kNames.size(); ++i) {
      const Values exact = models_[i].weights();
      const double moved = distance(exact, starts_.at(i)) + 0.02 * distance(exact, {});
      largest = std::max(largest, distance(probe.weights[i].values(), exact) / moved);
      if (!has_average()) continue;
      const Tensor out(shape_);
      process_->optimizer.average(process_->ids.at(i), out.view);
      largest = std::max(largest, distance(out.values(), models_[i].average(rule_)) / moved);
    }
    return largest;
  }

  std::string history;

 private:
  std::size_t draw(std::size_t count) { return random_() % count; }

  [[nodiscard]] bool is_schedule_free() const {
    return std::holds_alternative<ScheduleFreeAdamW>(rule_);
  }
  [[nodiscard]] bool has_average() const {
    return is_schedule_free() ||
           std::visit([](const auto& own) { return own.average_decay.has_value(); }, rule_);
  }

  std::unique_ptr<Process> new_process(const Rule& rule, DType dtype) {
    const Layout layout = kLayouts.at(draw(kLayouts.size()));
    return std::make_unique<Process>(rule, shape_, dtype, layout, draw(2) == 0);
  }

  /// With another rate, and perhaps with state added or dropped.
  Rule changed_rule() {
    Rule next = rule_;
    const auto flip = [](std::optional<double>& option) {
      option = option ? std::nullopt : std::optional(0.75);
    };
    std::visit(
        [&]<class Options>(Options& own) {
          own.lr *= draw(2) == 0 ? 0.8 : 1.25;
          if (!is_schedule_free() && draw(2) == 0) flip(own.average_decay);
          if (draw(2) == 0) return;
          if constexpr (std::is_same_v<Options, AdamW>) own.amsgrad = !own.amsgrad;
          if constexpr (std::is_same_v<Options, Muon>) flip(own.row_norm_beta);
          if constexpr (std::is_same_v<Options, Sgd>)
            own.momentum = own.momentum == 0 || own.nesterov ? 0.7 : 0;
          if constexpr (std::is_same_v<Options, RmsProp>) {
            own.momentum = 0.5 * static_cast<double>(draw(2));
            own.centered = !own.centered;
          }
        },
        next);
    return next;
  }

  void take(const Rule& next) {
    rule_ = next;
    for (ExactParam& model : models_) model.keep_only_state_of(rule_);
  }

  void step() {
    history += " step";
    for (std::size_t i = 0; i < kNames.size(); ++i) {
      const Values gradient = gaussian(count_of(shape_), random_(), draw(2) == 0 ? 0.02F : 0.1F);
      const View view = process_->gradients[i].view;
      write(view, gradient);
      process_->optimizer.set_grad(process_->ids.at(i), is_frozen_.at(i) ? View() : view);
      if (!is_frozen_.at(i)) models_[i].step(rule_, gradient);
    }
    REQUIRE(process_->optimizer.step().applied);
  }

  /// In a new process, with other options, which the load keeps or replaces.
  void resume(DType dtype) {
    const Rule other = changed_rule();
    const bool keeps = draw(2) == 0;
    // Within one type, the host may carry the weights over by itself, here as float32.
    const bool with_weights =
        dtype != process_->weights[0].view.dtype || dtype == DType::f64 || draw(2) == 0;
    history += " resume(type " + std::to_string(int(dtype)) + (keeps ? ", keep" : "") +
               (with_weights ? ", weights)" : ")");
    std::unique_ptr<Process> next = new_process(other, dtype);
    for (std::size_t i = 0; i < kNames.size() && !with_weights; ++i)
      write(next->weights[i].view, process_->weights[i].values());
    const LoadReport report =
        next->optimizer.load(saved(process_->optimizer, {.weights = true}),
                             {.keep_options = keeps, .weights = with_weights});
    CHECK((report.loaded == 2 && report.left_out.empty()));
    process_ = std::move(next);
    if (keeps) take(other);
  }

  /// By a reset, or by a removal and a new registration. Either drops the master copy.
  void start_anew(std::size_t i, bool removes) {
    history += (removes ? " remove " : " reset ") + std::to_string(i);
    Optimizer& optimizer = process_->optimizer;
    const Tensor& weights = process_->weights[i];
    removes ? optimizer.remove(process_->ids.at(i)) : optimizer.reset(process_->ids.at(i));
    if (removes) process_->ids.at(i) = optimizer.add(GroupId(0), kNames.at(i), weights.view);
    starts_.at(i) = weights.values();
    models_[i] = {shape_, starts_.at(i)};
  }

  /// Schedule-free's average goes into the weights, and training goes on.
  void publish() {
    if (!is_schedule_free()) return;
    history += " publish";
    for (std::size_t i = 0; i < kNames.size(); ++i)
      process_->optimizer.average(process_->ids.at(i), process_->weights[i].view);
    if (draw(2) == 0) resume(process_->weights[0].view.dtype);
    is_frozen_ = {};
    step();
  }

  std::mt19937_64 random_;
  Rule rule_;
  Shape shape_ = {6, 5};
  std::unique_ptr<Process> process_;
  std::array<Values, 2> starts_;
  std::vector<ExactParam> models_;
  std::array<bool, 2> is_frozen_ = {};
};

void check_sequences(int count) {
  for (const auto& [name, rule] : all_rules()) {
    if (imitates_bf16(rule)) continue;
    const int runs = std::holds_alternative<ScheduleFreeAdamW>(rule) ? 4 * count : count;
    for (int number = 0; number < runs; ++number) {
      std::uint64_t seed = number;
      for (const char letter : name) seed = 131 * seed + letter;
      Run run(rule, seed);
      for (int call = 0; call < 24; ++call) {
        run.call();
        if (call % 3 != 2) continue;
        INFO(name << ", run " << number << ":" << run.history);
        REQUIRE(run.error() < tolerance_of(rule));
      }
    }
  }
}

TEST_CASE(
    "any sequence of steps, changes, resumes, averages, resets and removals follows the formulas") {
  check_sequences(3);
}

TEST_CASE("so do many more sequences", "[.sequences]") { check_sequences(60); }

}  // namespace
}  // namespace test
