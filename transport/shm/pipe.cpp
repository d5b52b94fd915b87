#include "transport/shm/pipe.hpp"

namespace dspark::transport::shm {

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
  copy_bytes(bytes.first(to.size()), to);
  position_ += to.size();
  return to.size();
}

std::optional<std::size_t> Pipe::read_some(MutableBytes into) {
  if (position_ == their_position_) their_position_ = theirs_->position;
  const std::uint64_t unread_bytes = their_position_ - position_;
  if (unread_bytes > ring_.size()) return {};
  const Bytes from = chunk(std::min(into.size(), unread_bytes));
  copy_bytes(from, into);
  position_ += from.size();
  return from.size();
}

// Each end writes its own word and then reads the other's, sequentially consistent, so that no wake-up is lost.
void Pipe::publish() {
  ours_->position = position_;
  if (theirs_->asleep != 0 && theirs_->asleep.exchange(0) != 0) std::ignore = bell_.send_some(bytes_of('!'));
}

bool Pipe::prepare_to_sleep() {
  std::array<std::byte, 64> earlier_rings{};
  const bool is_open = bell_.receive_some(earlier_rings).has_value();
  ours_->asleep = 1;
  return is_open;
}

}  // namespace dspark::transport::shm
