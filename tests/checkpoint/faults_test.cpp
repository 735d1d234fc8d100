#include <cmath>

#include "base/crc32.h"
#include "base/files.h"
#include "support/allocations.h"
#include "support/c_api.h"
#include "support/checkpoints.h"
#include "support/scratch_folder.h"

namespace test {
namespace {

using namespace spanstep;
using namespace spanstep::internal;

Bytes replaced(Bytes bytes, std::string_view old, std::string_view with) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  std::memcpy(&bytes.at(text.find(old)), with.data(), with.size());
  return bytes;
}

TEST_CASE("every truncation and every flipped byte is refused, with nothing changed") {
  Rig source({AdamCM{.buffer_capacity = 2}, {2, 3}});
  source.advance(0, 3);
  const Bytes whole = saved(source.optimizer, {true, {{"epoch", "3"}}});
  Rig target(source.trial);
  target.advance(0, 1);
  const Bytes before = saved(target.optimizer);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    check_error([&] { target.optimizer.load(std::span(whole).first(size)); }, {"cut short"},
                ErrorCode::corrupt);
  }
  for (std::size_t at = 0; at < whole.size(); ++at) {
    for (const std::byte flip : {std::byte{1}, std::byte{0xFF}}) {
      Bytes damaged = whole;
      damaged[at] ^= flip;
      CAPTURE(at, int(flip));
      check_error([&] { target.optimizer.load(damaged); }, {}, ErrorCode::corrupt);
    }
  }
  CHECK(bool(saved(target.optimizer) == before));
  CHECK(crc32(std::as_bytes(std::span("The quick brown fox jumps over the lazy dog", 43))) ==
        0x414FA339);
}

TEST_CASE("each mismatch has its own message, and a partial load reports it") {
  Network source;
  const GroupId group = source.optimizer.add_group(AdamW{.lr = 0.5});
  source.add(group, "kept", {3});
  source.add(group, "odd", {2, 3});
  source.optimizer.step();
  const Bytes file = saved(source.optimizer);
  const auto check_case = [&](const std::function<void(Network&)>& add, const std::string& name,
                              const std::string& reason) {
    Network target;
    target.add(target.optimizer.add_group(AdamW{}), "kept", {3});
    add(target);
    const Bytes before = saved(target.optimizer);
    check_error([&] { target.optimizer.load(file); }, {'"' + name + "\" " + reason},
                ErrorCode::mismatch);
    CHECK(bool(saved(target.optimizer) == before));
    const LoadReport report = target.optimizer.load(file, {.partial = true});
    REQUIRE(!report.left_out.empty());
    CHECK((report.loaded == 1 && report.left_out[0].name == name &&
           report.left_out[0].reason.starts_with(reason)));
    CHECK(target.optimizer.step_count(ParamId(0)) == 1);
  };
  check_case([](Network&) {}, "odd", "is in the checkpoint, but not registered");
  check_case([](Network& n) { n.add(GroupId(0), "new", {2}); }, "new",
             "is registered, but missing");
  check_case(
      [](Network& n) {
        n.add(GroupId(0), "odd", {3, 2});
      },
      "odd", "has exp_avg in the shape [2, 3], but needs [3, 2]");
  check_case(
      [](Network& n) {
        n.add(n.optimizer.add_group(RowBlendAdamW{}), "odd", {2, 3});
      },
      "odd", "was saved under adamw, but its rule is row_blend_adamw");

  Network split;
  split.add(split.optimizer.add_group(AdamW{.lr = 0.1}), "kept", {3});
  split.add(split.optimizer.add_group(AdamW{.lr = 0.2}), "odd", {2, 3});
  check_error([&] { source.optimizer.load(saved(split.optimizer)); },
              {"share a group", "keep_options"}, ErrorCode::mismatch);
}

TEST_CASE("files that are newer, damaged or past a limit are named as such") {
  Network network = trained(1);
  const Bytes file = saved(network.optimizer);
  const auto refuses = [&](const Bytes& bytes, const std::string& part,
                           ErrorCode code = ErrorCode::corrupt) {
    check_error([&] { network.optimizer.load(bytes); }, {part}, code);
  };
  const Bytes third = replaced(file, R"(version":"2")", R"(version":"3")");
  refuses(third, "checksum");
  refuses(replaced(third, R"(checksum":")", R"(checksum":"x)"), "newer release",
          ErrorCode::unsupported);
  refuses(replaced(file, "0.001", "0.002"), "checksum");
  refuses(Bytes(100, std::byte{'x'}), "limit of 100000000 bytes");
  refuses(safetensors_file(std::string(100000, '[')), "deeper than 16");
  refuses(safetensors_file("[]"), "not a JSON object");
  refuses(safetensors_file(R"({"a": 1, "a": 1})"), "given twice");
  refuses(safetensors_file(R"({"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 0]}})"),
          "malformed");
  refuses(
      safetensors_file(
          R"({"a": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}})"),
      "does not fit");
  refuses(safetensors_file(R"({"a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]}})",
                           Bytes(8)),
          "gap");
  refuses(safetensors_file("{}", Bytes(1)), "too long");
  CHECK(bool(saved(network.optimizer) == file));

  Network foreign;
  foreign.add(foreign.optimizer.add_group(AdamW{}), "w", {1});
  const std::string header =
      R"({"w.exp_avg": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
      "w.exp_avg_sq": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
      "w.step": {"dtype": "F32", "shape": [1], "data_offsets": [8, 12]}})";
  for (const Values& values :
       {Values{NAN, 1, 1}, Values{1, -1, 1}, Values{1, 1, 1.5}, Values{1, 1, -1}}) {
    check_error(
        [&] { foreign.optimizer.load(safetensors_file(header, std::as_bytes(std::span(values)))); },
        {"\"w\" has a value in"}, ErrorCode::mismatch);
  }
}

TEST_CASE("a source that changes between its readings stops the optimizer until a load succeeds") {
  // The state is put over the checkpoint's last tensor, so that loading changes its own source.
  const Trial trial = {AdamW{}, {16}};
  Rig source(trial);
  source.advance(0, 1);
  const Bytes whole = saved(source.optimizer);
  Bytes changing = whole;
  const Tensor weights({16});
  Values second(16);
  State state(trial.rule, weights.view);
  state["exp_avg"].data = &changing[changing.size() - 64];
  state["exp_avg_sq"] = second;
  Optimizer optimizer;
  optimizer.add(optimizer.add_group(trial.rule), "w", weights.view, {}, state);
  check_error([&] { optimizer.load(changing); }, {"changed while"}, ErrorCode::io);
  check_error([&] { optimizer.step(); }, {"load again"}, ErrorCode::io);
  optimizer.load(whole);
  CHECK(optimizer.step().applied);
}

TEST_CASE("another writer's second moment that has underflowed is refused") {
  constexpr std::size_t kCount = 70000;
  Rig rig({AdamW{}, {kCount}});
  std::vector<Float16> data(2 * kCount + 1);
  data.back() = to_f16(9);
  const auto load = [&] {
    rig.optimizer.load(safetensors_file(
        R"({"w.exp_avg": {"dtype": "F16", "shape": [70000], "data_offsets": [0, 140000]},
        "w.exp_avg_sq": {"dtype": "F16", "shape": [70000], "data_offsets": [140000, 280000]},
        "w.step": {"dtype": "F16", "shape": [], "data_offsets": [280000, 280002]}})",
        std::as_bytes(std::span(data))));
  };
  data[kCount - 1] = to_f16(5e-5F);
  check_error(load, {"\"w\"", "exp_avg_sq", "underflowed"}, ErrorCode::mismatch);
  data[2 * kCount - 1] = to_f16(1e-7F);
  load();
  CHECK(rig.optimizer.step_count(rig.param) == 9);
}

TEST_CASE("running out of memory at any allocation is a status, and changes nothing") {
  // OpenMP ends the process if it cannot start a thread. Linked statically, it meets the limit too.
  Rig({AdamW{}, {1000, 1000}, {.threads = 2}}).advance(0, 1);
  const ScratchFolder folder;
  const std::string path = (folder.path / "state").string();
  Values values = gaussian(80000, 1);
  const spanstep_view weights = spanstep_matrix(values.data(), SPANSTEP_F32, 200, 200);
  const spanstep_view gradient = spanstep_matrix(values.data() + 40000, SPANSTEP_F32, 200, 200);
  const auto handle = create_optimizer(R"({"threads": 2})");
  spanstep_optimizer* optimizer = handle.get();
  const auto everything = [&] {
    int64_t size = 0;
    ok(spanstep_optimizer_checkpoint_bytes(optimizer, &size));
    Bytes bytes(size);
    ok(spanstep_optimizer_save_memory(optimizer, bytes.data(), size));
    return std::pair(bytes, values);
  };
  const char* text = nullptr;
  const std::vector<std::function<spanstep_status()>> calls = {
      [&] {
        return spanstep_optimizer_add_recipe(
            optimizer, R"({"recipe": "OfficialMuonWithAuxAdam", "betas": [0.5, 0.5]})", nullptr,
            nullptr);
      },
      [&] {
        return spanstep_optimizer_add_param(optimizer, 0, "a name too long to be stored in place",
                                            &weights, nullptr);
      },
      [&] { return spanstep_optimizer_set_grad(optimizer, 0, &gradient); },
      [&] {
        return spanstep_optimizer_set_rule(optimizer, 0, R"({"coefficients": [[1.5, -0.5, 0]]})");
      },
      [&] { return spanstep_optimizer_save(optimizer, path.c_str()); },
      [&] { return spanstep_optimizer_step(optimizer, nullptr, nullptr); },
      [&] { return spanstep_optimizer_load(optimizer, path.c_str()); },
      [&] { return spanstep_optimizer_load_report(optimizer, &text); }};
  for (const auto& call : calls) {
    const auto before = everything();
    for (std::int64_t allowed = 0;; ++allowed) {
      spanstep_status status = SPANSTEP_OK;
      with_allocation_limit(allowed, [&] { status = call(); });
      if (status == SPANSTEP_OK) break;
      INFO(spanstep_last_error());
      REQUIRE(status == SPANSTEP_OUT_OF_MEMORY);
      REQUIRE(bool(everything() == before));
    }
  }
  CHECK(text ==
        std::string(R"({"changed":[],"left_out":[],"loaded":1,"metadata":{},"weights":false})"));
  const Bytes bytes = everything().first;
  ok(spanstep_optimizer_load_memory(optimizer, bytes.data(), std::ssize(bytes),
                                    R"({"partial": true})"));
  refused(spanstep_optimizer_load_memory(optimizer, bytes.data(), 9, nullptr), "cut short",
          SPANSTEP_CORRUPT);
}

TEST_CASE("a file with a UTF-8 name is replaced in one go, by one save at a time") {
  const ScratchFolder folder;
  const std::filesystem::path path = folder.path / u8"\u00E9tat \u6A21\u578B";
  const auto optimizer = create_optimizer();
  ok(spanstep_optimizer_save(optimizer.get(), utf8(path).c_str()));
  CHECK(exists(path));
  Network network = trained(2);
  {
    Sink rival(path);
    rival.write(0, Bytes(3));
    check_error([&] { network.optimizer.save(path); }, {"\xC3\xA9tat", "another save"},
                ErrorCode::io);
    ok(spanstep_optimizer_load(optimizer.get(), utf8(path).c_str()));
  }
  for (int round = 0; round < 20; ++round) network.optimizer.save(path);
  CHECK(version_1_network().optimizer.load(path).loaded == 9);
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path), {}) == 1);
  check_error([&] { network.optimizer.save(folder.path); }, {"not a regular file"}, ErrorCode::io);
  check_error([&] { network.optimizer.load(folder.path / "none"); }, {"cannot read", "none"},
              ErrorCode::io);
}

}  // namespace
}  // namespace test
