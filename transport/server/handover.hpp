#pragma once

#include <memory>

#include "base/fd.hpp"
#include "base/spsc_queue.hpp"
#include "transport/server/connection.hpp"

namespace dspark::transport {

/// All that the control thread and the data thread share. A connection in a queue has a seat, so neither can fill up.
struct Handover {
  explicit Handover(std::size_t seat_count) : seats(seat_count), admitted(seat_count), retired(seat_count) {}

  const std::size_t seats;
  SpscQueue<std::unique_ptr<Connection>> admitted;
  SpscQueue<std::unique_ptr<Connection>> retired;
  /// A newcomer waits for a seat. The data thread picks who leaves, since only it knows who holds the session now.
  std::atomic<bool> room_wanted{false};
  Event wake_data;
  Event wake_control;
};

}  // namespace dspark::transport
