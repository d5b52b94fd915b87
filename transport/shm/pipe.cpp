#include "transport/shm/pipe.hpp"

#include "transport/wire/socket.hpp"

namespace dspark::transport::shm {
namespace {

/// For a chunk, the C library uses a string instruction, which is slower on lines that another core holds.
void copy_by_lines(Bytes from, MutableBytes to) {
  constexpr std::size_t kLineBytes = 64, kAheadBytes = 2048;
  std::size_t done = std::min(from.size(), -reinterpret_cast<std::uintptr_t>(to.data()) % kLineBytes);
  copy_bytes(from.first(done), to);
  for (; done + kLineBytes <= from.size(); done += kLineBytes) {
    __builtin_prefetch(&from[std::min(done + kAheadBytes, from.size() - 1)]);
    std::memcpy(&to[done], &from[done], kLineBytes);
  }
  copy_bytes(from.subspan(done), to.subspan(done));
}

}  // namespace

MutableBytes Pipe::chunk(std::size_t wanted) const {
  constexpr std::size_t kChunkBytes = 32 << 10;
  const MutableBytes to_the_end = ring_.subspan(position_ % ring_.size());
  return to_the_end.first(std::min({wanted, kChunkBytes, to_the_end.size()}));
}

std::optional<std::size_t> Pipe::write_some(Bytes bytes) {
  if (position_ - their_position_ == ring_.size()) their_position_ = theirs_->position;
  const std::uint64_t unread_bytes = position_ - their_position_;
  if (unread_bytes > ring_.size()) return {};
  const MutableBytes to = chunk(std::min(bytes.size(), ring_.size() - unread_bytes));
  copy_by_lines(bytes.first(to.size()), to);
  position_ += to.size();
  return to.size();
}

std::optional<std::size_t> Pipe::read_some(MutableBytes into) {
  if (position_ == their_position_) their_position_ = theirs_->position;
  const std::uint64_t unread_bytes = their_position_ - position_;
  if (unread_bytes > ring_.size()) return {};
  const Bytes from = chunk(std::min(into.size(), unread_bytes));
  copy_by_lines(from, into);
  position_ += from.size();
  return from.size();
}

// Each end writes its own word and then reads the other's, sequentially consistent, so that no wake-up is lost.
void Pipe::publish() {
  ours_->position = position_;
  if (theirs_->asleep != 0 && theirs_->asleep.exchange(0) != 0)
    ::send(bells_.theirs, "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool Pipe::prepare_to_sleep() {
  std::array<std::byte, 64> earlier_rings{};
  const ssize_t result = ::recv(bells_.ours, earlier_rings.data(), earlier_rings.size(), MSG_DONTWAIT);
  ours_->asleep = 1;
  return result != 0 && bytes_moved(result).has_value();
}

}  // namespace dspark::transport::shm
