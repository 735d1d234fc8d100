// The plugin's bookkeeping against a plain cache, with no llama.cpp.
#include <random>

#include "llama/host.h"

namespace test::llama {
namespace {

/// With 8 bits the rounding errs by under 1%. One wrong token among 100 errs by 10%.
constexpr double kRounding = 0.03;

/// Leaves a state whole, or cuts it short, or changes one side of some cells.
void spoil(SavedState& state, std::mt19937& random) {
  const auto way = random() % 4;
  if (way == 1) state.cells.resize(state.cells.size() / 2);
  for (std::size_t i = 0; way >= 2 && i < state.cells.size(); i += 1 + random() % 9) {
    const Side side = way == 2 ? kKeys : kValues;
    const std::int64_t c = static_cast<std::int64_t>(random()) % Host::width(side);
    state.cells[i].rows[side][c] = 5;
    state.rows[side][i * Host::width(side) + c] = to_f16(5);
  }
}

/// One of the things that llama.cpp does to its cache, to one of four sequences.
void act_at_random(Host& host, std::vector<SavedState>& states, std::mt19937& random) {
  const auto below = [&](int end) { return static_cast<int>(random() % std::max(end, 1)); };
  const int sequence = below(4);
  const int length = host.length(sequence);
  const int first = below(length);
  if (host.free_cells() < 40) return host.remove(sequence);
  switch (below(12)) {
    case 0:  // A new prompt with the old one's prefix.
      return host.remove(sequence, first);
    case 1:  // A rejected draft.
      return host.remove(sequence, length - below(6));
    case 2:
      return host.copy(sequence, (sequence + 1 + below(3)) % 4, below(2) == 0 ? first : length);
    case 3:
      host.remove(sequence, first, first + below(30));
      if (below(2) == 0) host.turn_keys(sequence, first);
      return;
    case 4:
      return states.push_back(host.save(sequence));
    case 5:
      if (states.empty()) return;
      if (SavedState state = states[below(static_cast<int>(states.size()))];
          std::ssize(state.cells) <= host.free_cells()) {
        spoil(state, random);
        host.restore(state, sequence);
      }
      return;
    case 6:
    case 7:
      host.is_causal = below(8) > 0;
      REQUIRE(host.decode(sequence, 1 + below(39)) < kRounding);
      host.is_causal = true;
      return;
    default:
      std::vector<int> mixed(1 + below(8));
      for (int& each : mixed) each = below(4);
      REQUIRE(host.decode(mixed) < kRounding);
  }
}

TEST_CASE("random operations on four sequences give a plain cache's attention") {
  const int seed = GENERATE(range(0, 12));
  CAPTURE(seed);
  Host host(320, 8, seed % 4 == 3 ? 0.5 : 0);
  if (seed % 3 == 1) host.window = 10 + 5 * seed;
  if (seed % 2 == 1) host.sinks = {0, 1, 2, 3};
  std::vector<SavedState> states;
  std::mt19937 random(seed);
  for (int step = 0; step < 300; ++step) {
    CAPTURE(step);
    act_at_random(host, states, random);
  }
}

TEST_CASE("sequences that take turns each keep one segment") {
  Host host(400);
  host.decode(0, 50);
  for (const int other : {1, 2}) host.copy(0, other);
  for (int step = 0; step < 100; ++step) REQUIRE(host.decode({0, 1, 2}) < kRounding);
  CHECK(host.stream.segments().size() == 3);
}

TEST_CASE("rejected drafts leave no segments behind") {
  Host host(700);
  for (int step = 0; step < 200; ++step) {
    REQUIRE(host.decode(0, 2 + step % 5) < kRounding);
    host.remove(0, host.length(0) - step % 4 - 1);
    REQUIRE(host.stream.segments().size() <= 3);
  }
}

TEST_CASE("a tree of drafts is gathered, so that a query's calls stay few") {
  Host host(300);
  host.decode(0, 10);
  for (int step = 0; step < 200; ++step) {
    host.copy(0, 1);
    REQUIRE(host.decode({0, 1}) < kRounding);
    host.remove(1);
    REQUIRE(host.stream.segments().size() <= 36);
  }
}

TEST_CASE("a sliding window frees what it has passed") {
  Host host(96, 4);
  host.window = 64;
  std::int64_t early = 0;
  for (int step = 0; step < 1000; ++step) {
    host.remove(0, 0, step - 80);
    host.decode(0, 1);
    if (step < 200) early = std::max(early, host.allocated_bytes());
    REQUIRE(host.allocated_bytes() <= early * 11 / 10);
  }
  CHECK(host.stream.segments().size() == 1);
}

TEST_CASE("memory does not grow over 200 requests, even ever shorter ones") {
  Host host(256, 4);
  for (int request = 0; request < 200; ++request) {
    host.remove(0, 2);
    host.decode(0, 210 - request);
    for (int token = 0; token < 8; ++token) host.decode(0, 1);
    REQUIRE(host.stream.segments().size() <= 14);
  }
}

TEST_CASE("twenty restores with a moving prefix add little to the first rounding") {
  Host host(300, 4);
  host.decode(0, 200);
  const auto error_of_rows = [&] {
    const SavedState state = host.save(0);
    Values got;
    Values want;
    for (const Float16 number : state.rows[kValues]) got.push_back(to_float(number));
    for (const Cell& cell : state.cells)
      want.insert(want.end(), cell.rows[kValues].begin(), cell.rows[kValues].end());
    return relative_error(got, want, {});
  };
  const double first = error_of_rows();
  for (int round = 0; round < 20; ++round) {
    host.remove(0, round, round + 1);
    host.restore(host.save(0), 0);
    host.decode(0, 1);
  }
  CHECK(error_of_rows() < 1.1 * first);
}

TEST_CASE("a restored state gets its own pages back, in any cells and as often as it comes") {
  Host host(500, 4);
  for (int step = 0; step < 60; ++step) host.decode({0, 1, 0});
  host.remove(1);
  host.decode(0, 70);  // These fill the gaps, so the cells are not in the tokens' order.
  const SavedState state = host.save(0);
  for (int round = 0; round < 20; ++round) {
    for (const int sequence : {0, 1, 2}) host.remove(sequence);
    host.decode(2, 1 + 5 * round);
    host.restore(state, 0);
    host.restore(state, 1);
    host.decode(2, 1);
    REQUIRE(host.cells_of_bits(8) == 0);
    for (const Side side : kSides) {
      for (const int sequence : {0, 1})
        REQUIRE(std::ranges::equal(host.save(sequence).rows[side], state.rows[side], {},
                                   &Float16::bits, &Float16::bits));
    }
  }
}

TEST_CASE("a row with one other bit, in its keys or its values, is not taken for a kept one") {
  const Side side = GENERATE(kKeys, kValues);
  Host host(200, 4);
  host.decode(0, 100);
  SavedState state = host.save(0);
  state.rows[side][41 * Host::width(side) - 1].bits ^= 1;
  host.restore(state, 0);
  host.decode(0, 1);
  CHECK(host.cells_of_bits(8) == 1);
  CHECK(host.save(0).rows[side][41 * Host::width(side) - 1].bits ==
        state.rows[side][41 * Host::width(side) - 1].bits);
}

TEST_CASE("six conversations by turns stay at 4 bits, and what is kept for them stays flat") {
  Host host(256, 4);
  std::vector<SavedState> states;
  for (int talk = 0; talk < 6; ++talk) {
    host.remove(0);
    host.decode(0, 120);
    states.push_back(host.save(0));
  }
  std::int64_t early = 0;
  for (int request = 0; request < 200; ++request) {
    host.restore(states[request % 6], 0);
    host.remove(0, 110);
    host.decode(0, 10);
    states[request % 6] = host.save(0);
    REQUIRE(host.cells_of_bits(8) == 0);
    if (request < 24) early = std::max(early, host.shelf.allocated_bytes());
    REQUIRE(host.shelf.allocated_bytes() <= early * 11 / 10);
  }
}

TEST_CASE("what is kept for states that never come back is bounded, and the oldest go") {
  Host host(128, 4);
  std::vector<SavedState> states;
  std::int64_t early = 0;
  for (int request = 0; request < 200; ++request) {
    host.remove(0);
    host.decode(0, 100);
    states.push_back(host.save(0));
    if (request < 8) early = host.shelf.allocated_bytes();
    REQUIRE(host.shelf.allocated_bytes() <= early * 11 / 10);
  }
  for (const int request : {0, 198}) {
    host.restore(states[request], 0);
    host.decode(0, 1);
    CHECK(host.cells_of_bits(8) == (request == 0 ? 100 : 0));
  }
}

TEST_CASE("a save decodes each page once, even where old and new tokens alternate") {
  Host host(600);
  for (int step = 0; step < 200; ++step) host.decode({0, 1});
  host.remove(1);
  host.decode(0, 200);
  std::list<Segment> segments;
  for (const Segment& segment : host.stream.segments())
    segments.push_back({.cache = segment.cache.fork(), .extents = segment.extents});
  Reader reader(segments, host.stream.shape());
  std::vector<Float16> row(Host::width(kKeys));
  for (int cell = 0; cell < 400; ++cell) reader.read(kKeys, cell, 1, row.data());
  CHECK(reader.pages_decoded() <= 400 / 16 + 1);
}

TEST_CASE("a copy of a stream shares its memory, and then goes its own way") {
  Host from(200);
  Host to(200);
  from.decode(0, 100);
  to.decode(0, 30);
  to.stream.copy_from(from.stream);
  to.cells = from.cells;
  to.remove(0, 60);
  CHECK(to.decode(0, 50) < kRounding);
  CHECK(from.decode(0, 50) < kRounding);
}

TEST_CASE("numbers that are not finite fail their own sequence, and no other") {
  Host host(200);
  host.decode(0, 40);
  host.decode(1, 40);
  SECTION("in a batch") {
    host.key_factor = NAN;
    check_error([&] { host.decode(1, 20); }, {"keys"});
    host.key_factor = 1;
    host.remove(1, 40);
    CHECK(host.decode(1, 5) < kRounding);
  }
  SECTION("in a restored state") {
    SavedState state = host.save(1);
    state.rows[kValues][100] = Float16{0x7E00};
    host.restore(state, 1);
    CHECK_THROWS_WITH(host.decode(1, 1),
                      "a token sees a cell that is empty or not finite; a state "
                      "that was restored may be damaged");
    CHECK(host.save(1).rows[kValues][100].bits == 0x7E00);
    // Nothing is left to try again before each batch.
    const std::int64_t releases = host.releases;
    for (int step = 0; step < 5; ++step) host.decode(0, 1);
    CHECK(releases == 1);
    CHECK(host.releases == 1);
  }
  CHECK(host.decode(0, 20) < kRounding);
}

}  // namespace
}  // namespace test::llama
