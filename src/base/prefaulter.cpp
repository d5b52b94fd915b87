#include "base/prefaulter.hpp"

#include "base/memory.hpp"
#include "base/thread.hpp"

namespace dspark {
namespace {

/// A huge page. Small pieces hold the process's memory map only briefly.
constexpr std::size_t kPieceBytes = std::size_t{2} << 20;

}  // namespace

Prefaulter::Prefaulter(MutableBytes memory)
    : memory_(memory), thread_(start_thread("dspark-prefault", [this](const std::stop_token& stop) { run(stop); })) {}

Prefaulter::~Prefaulter() {
  thread_.request_stop();
  wanted_bytes_ = SIZE_MAX;
  wanted_bytes_.notify_one();
}

void Prefaulter::commit_first(std::size_t bytes) {
  bytes = std::min(round_up(bytes, kPieceBytes), memory_.size());
  if (bytes <= wanted_bytes_) return;
  wanted_bytes_ = bytes;
  wanted_bytes_.notify_one();
}

void Prefaulter::run(const std::stop_token& stop) {
  for (std::size_t done = 0;;) {
    wanted_bytes_.wait(done);
    if (stop.stop_requested()) return;
    const MutableBytes piece = memory_.subspan(done, std::min(kPieceBytes, memory_.size() - done));
    commit(piece);
    done += piece.size();
  }
}

}  // namespace dspark
