#include "shard/collective.h"

#include "base/fields.h"
#include "engine/options.h"
#include "shard/plan.h"

namespace spanstep::internal {

Collective::Collective(Transport& transport)
    : transport_(transport), rank_(transport.rank()), ranks_(transport.ranks()) {
  check("transport",
        {{"ranks", &ranks_, between(1, kMaxRanks)}, {"rank", &rank_, between(0, ranks_ - 1)}});
  control_ = Buffer(ranks_ * kControlBytes, {"messages"});
  sizes_.resize(ranks_);
}

template <class Call>
void Collective::transfer(Call call) {
  if (broken_) {
    fail_as(ErrorCode::io, "the transport has failed; make a new optimizer and load a checkpoint");
  }
  broken_ = true;
  call();
  broken_ = false;
}

void Collective::all_to_all(const std::byte* out, Transport::Sizes out_sizes, std::byte* in,
                            Transport::Sizes in_sizes) {
  transfer([&] { transport_.all_to_all(out, out_sizes, in, in_sizes); });
}

void Collective::all_gather(std::byte* parts, Transport::Sizes sizes) {
  transfer([&] { transport_.all_gather(parts, sizes); });
}

void Collective::broadcast(std::span<std::byte> bytes, int root) {
  for (std::int64_t at = 0; at < std::ssize(bytes); at += kMaxMessageBytes) {
    const auto part =
        bytes.subspan(at, std::min<std::int64_t>(kMaxMessageBytes, std::ssize(bytes) - at));
    transfer([&] { transport_.broadcast(part, root); });
  }
}

std::string Collective::text_of(int root, const std::string& own) {
  std::uint64_t length = own.size();
  sync();
  broadcast(std::as_writable_bytes(std::span(&length, 1)), root);
  std::string result = rank_ == root ? own : std::string(length, ' ');
  sync();
  broadcast(std::as_writable_bytes(std::span(result)), root);
  return result;
}

void Collective::cancel(std::string_view reason) noexcept {
  try {
    settle(static_cast<int>(ErrorCode::mismatch), reason);
  } catch (...) {
    return;  // This rank has its own error to report.
  }
}

void Collective::announce_exception() {
  try {
    throw;
  } catch (const Error& error) {
    settle(static_cast<int>(error.code()), error.what());
  } catch (const std::bad_alloc&) {
    settle(static_cast<int>(ErrorCode::out_of_memory), "out of memory");
  } catch (const std::exception& error) {
    settle(static_cast<int>(ErrorCode::io), error.what());
  }
  throw;
}

void Collective::settle(int code, std::string_view message) {
  int culprit = 0;
  int first_code = 0;
  gather(
      1, [&](std::size_t) { return code; },
      [&](int from, std::size_t, int theirs) {
        if (first_code != 0) return;
        culprit = from;
        first_code = theirs;
      });
  if (first_code == 0) return;
  std::array<char, kControlBytes> cause = {};
  std::size_t length = std::min(message.size(), cause.size() - 1);
  // Never within a UTF-8 character.
  while (length > 0 && length < message.size() && (message[length] & 0xC0) == 0x80) --length;
  std::copy_n(message.begin(), length, cause.begin());
  broadcast(std::as_writable_bytes(std::span(cause)), culprit);
  all_know_ = true;
  fail_as(static_cast<ErrorCode>(first_code), "rank ", culprit, ": ", cause.data());
}

}  // namespace spanstep::internal
