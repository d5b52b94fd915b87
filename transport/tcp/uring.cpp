#include "transport/tcp/uring.hpp"

#include <liburing.h>

#include <stdexcept>

#include "base/text.hpp"

namespace dspark::transport {
namespace {

/// The ring has an entry for every operation that can exist, so there always is one.
io_uring_sqe* entry_for(io_uring* ring, Uring::Operation& operation) {
  io_uring_sqe* entry = io_uring_get_sqe(ring);
  io_uring_sqe_set_data(entry, &operation);
  operation.in_flight = true;
  return entry;
}

}  // namespace

void Uring::Close::operator()(io_uring* ring) const {
  io_uring_queue_exit(ring);
  delete ring;
}

Uring::Uring(unsigned max_operations) {
  auto ring = std::make_unique<io_uring>();
  // By default the kernel interrupts the thread for each completion, which doubles a small round trip. With these
  // flags it sets a bit that `turn` sees.
  const int error =
      io_uring_queue_init(max_operations, ring.get(), IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG);
  if (error < 0) {
    throw std::runtime_error("io_uring_setup: " + errno_text(-error) +
                             " (it needs Linux 5.19 and a seccomp profile that allows it)");
  }
  ring_.reset(ring.release());
}

void Uring::queue_receive(Operation& operation, int socket, MutableBytes into) {
  io_uring_prep_recv(entry_for(ring_.get(), operation), socket, into.data(), into.size(), 0);
}

void Uring::queue_send(Operation& operation, int socket, Bytes bytes) {
  io_uring_prep_send(entry_for(ring_.get(), operation), socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

void Uring::turn() {
  // What a failed submission leaves in the queue goes with the next turn.
  if (io_uring_sq_ready(ring_.get()) > 0) io_uring_submit(ring_.get());
  for (io_uring_cqe* completion = nullptr; io_uring_peek_cqe(ring_.get(), &completion) == 0;) {
    *static_cast<Operation*>(io_uring_cqe_get_data(completion)) = {.in_flight = false, .result = completion->res};
    io_uring_cqe_seen(ring_.get(), completion);
  }
}

int Uring::fd() const { return ring_->ring_fd; }

}  // namespace dspark::transport
